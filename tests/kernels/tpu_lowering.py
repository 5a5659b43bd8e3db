"""Abstract TPU meshes, and the memory that a traced Pallas kernel needs."""

import math

import jax.extend
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from reasonjax.sharding.axes import MESH_AXES

TPU_INFO = {
    kind: pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(version), 1)
    for kind, version in [
        ("TPU v4", "v4"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5p", "v5p"),
        ("TPU v6 lite", "v6e"),
        ("TPU7x", "7x"),
    ]
}
STRICT_INTERPRETER = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0)


def build_tpu_mesh(kind, sizes=(1, 1, 1, 1)):
    device = AbstractDevice(kind, 1, "tpu")
    return AbstractMesh(sizes, MESH_AXES, (AxisType.Auto,) * 4, abstract_device=device)


def find_equations(jaxpr, name):
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from find_equations(inner, name)


def count_tiled_bytes(array):
    """Return the size of `array` with its last two dimensions padded to whole memory tiles."""
    *leading, rows, lanes = (1, *array.shape)
    row_bytes = math.ceil(rows * array.dtype.itemsize / 32) * 32
    return math.prod(leading) * row_bytes * math.ceil(lanes / 128) * 128


def assert_kernel_fits(call, kind):
    """Check a `pallas_call` equation against its own VMEM limit and the chip's VMEM and SMEM.

    Counts double-buffered blocks, scratch, and six temporaries as large as the largest matmul
    result. Returns the VMEM bytes.
    """
    kernel = call.params["jaxpr"]
    first_scratch = len(kernel.invars) - call.params["grid_mapping"].num_scratch_operands
    matmuls = find_equations(kernel, "dot_general")
    vmem_bytes = 6 * max(count_tiled_bytes(matmul.outvars[0].aval) for matmul in matmuls)
    smem_bytes = 0
    for index, ref in enumerate(variable.aval for variable in kernel.invars):
        memory_space = str(ref.memory_space)
        if memory_space == "smem":
            smem_bytes += ref.size * ref.dtype.itemsize
        elif memory_space not in ("any", "semaphore_mem"):
            vmem_bytes += count_tiled_bytes(ref) * (2 if index < first_scratch else 1)
    vmem_limit = call.params["compiler_params"].vmem_limit_bytes or 16 * 2**20
    assert vmem_bytes <= vmem_limit <= TPU_INFO[kind].vmem_capacity_bytes
    assert smem_bytes <= TPU_INFO[kind].smem_capacity_bytes / 8
    return vmem_bytes
