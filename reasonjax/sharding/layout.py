"""A layout says how many ways each kind of parallelism splits the work."""

import math
import tomllib
from dataclasses import asdict, astuple, dataclass

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from reasonjax.errors import UserError, unknown
from reasonjax.resources import shipped
from reasonjax.sharding.axes import MESH_AXES


@dataclass(frozen=True)
class Layout:
    data: int = 1
    fsdp: int = 1
    sequence: int = 1
    tensor: int = 1

    def __str__(self) -> str:
        split = [f"{axis}={size}" for axis, size in asdict(self).items() if size > 1]
        return ",".join(split) or "data=1"

    @property
    def devices(self) -> int:
        return math.prod(astuple(self))

    def mesh(self) -> Mesh:
        """A mesh on the first `devices` devices. Only the data axis crosses slices."""
        devices, shape = jax.devices()[: self.devices], astuple(self)
        slices = slice_count()
        if slices == 1:
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        elif self.data % slices:
            raise UserError(f"Layout {self} spans {slices} slices: make data a multiple of that.")
        else:
            within = (self.data // slices, *shape[1:])
            grid = mesh_utils.create_hybrid_device_mesh(
                within, (slices, 1, 1, 1), devices, allow_split_physical_axes=True
            )
        return Mesh(np.asarray(grid), MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def slice_count() -> int:
    """How many TPU slices this job spans."""
    if jax.default_backend() != "tpu":
        return 1
    return len({getattr(device, "slice_index", 0) for device in jax.devices()})


def device_memory() -> int | None:
    """The bytes that one accelerator has, or None on a CPU."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else None


def all_layouts(devices: int) -> list[Layout]:
    """Every way to write `devices` as a product over the four axes."""
    sizes = [size for size in range(1, devices + 1) if devices % size == 0]
    return [
        Layout(devices // (fsdp * sequence * tensor), fsdp, sequence, tensor)
        for tensor in sizes
        for sequence in sizes
        for fsdp in sizes
        if devices % (fsdp * sequence * tensor) == 0
    ]


def parse_layout(text: str, devices: int) -> Layout:
    """Read a name in configs/layouts.toml, or sizes such as `fsdp=4,tensor=2`.

    One axis may be `all`, and takes the devices that the others leave.
    """
    if "=" not in text:
        named = tomllib.loads((shipped("configs") / "layouts.toml").read_text(encoding="utf-8"))
        if text not in named:
            raise unknown("layout", text, named)
        text = named[text]
    sizes = _read_sizes(text)
    fixed = math.prod(int(size) for size in sizes.values() if size != "all")
    rest = max(devices // fixed, 1)
    layout = Layout(**{axis: rest if size == "all" else int(size) for axis, size in sizes.items()})
    if layout.devices != devices:
        raise UserError(
            f"Layout {text} needs {layout.devices} devices, and there are {devices}. "
            f"The sizes must multiply to {devices}."
        )
    return layout


def _read_sizes(text: str) -> dict[str, str]:
    sizes: dict[str, str] = {}
    for part in text.split(","):
        axis, _, size = (word.strip() for word in part.partition("="))
        if axis not in MESH_AXES:
            raise unknown("layout axis", axis, MESH_AXES)
        if axis in sizes or not (size == "all" or (size.isdecimal() and int(size) > 0)):
            raise UserError(f"Layout {text}: give {axis} once, as a positive number or 'all'.")
        sizes[axis] = size
    return sizes
