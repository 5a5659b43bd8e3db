"""A model ready to run: weights on their devices, a tokenizer, and a mesh."""

import dataclasses
import math
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tomli_w
from etils import epath
from jax.sharding import Mesh

from reasonjax import cpu, hub
from reasonjax.batch import Batch, Example, pack
from reasonjax.bin_packing import RowShape
from reasonjax.config import from_table, to_table
from reasonjax.errors import UserError
from reasonjax.memory import require_weights_fit
from reasonjax.nn import params as weights
from reasonjax.nn.fit import choose_layout, choose_rollout_layout
from reasonjax.nn.params import Compute, Params, Tree
from reasonjax.nn.spec import ModelSpec
from reasonjax.run_folder import manifest
from reasonjax.run_folder.files import write_whole
from reasonjax.sharding import hosts
from reasonjax.sharding.axes import shards
from reasonjax.sharding.layout import device_memory, slice_count
from reasonjax.step_shapes import StepLimits
from reasonjax.text.tokenizer import Tokenizer, load_tokenizer, train_tokenizer

VERIFIER_ROLES = ("orm", "prm", "preference", "genrm", "critic", "consistency")
_BFLOAT16_WIDTH = 512  # on a CPU, narrower products gain too little to be worth the rounding


@dataclass(frozen=True)
class Model:
    name: str
    params: Params
    tokenizer: Tokenizer
    mesh: Mesh
    rollout_mesh: Mesh
    role: str = "policy"  # or the kind of verifier, which says how to read its outputs
    row_length: int | None = None
    rows_per_device: int = 1
    is_training: bool = False  # whether a training run loaded it
    step_limits: StepLimits | None = None  # if set, micro-batches have fixed shapes

    def pack(self, examples: Sequence[Example]) -> list[Batch]:
        """Micro-batches for this model's mesh: in fixed shapes, if within `step_limits`."""
        rows, unit = self._get_row_count_and_unit()
        max_terms = max(len(example.parent) for example in examples)
        is_bounded = self.step_limits and max_terms <= self.step_limits.max_response_length
        shapes = self._plan_row_shapes() if is_bounded else []
        return pack(examples, row_length=self.row_length, rows=rows, unit=unit, shapes=shapes)

    def get_shapes_to_compile(self, batch: Batch) -> list[RowShape]:
        """Every fixed shape, if `batch` has one of them and there are several."""
        _, unit = self._get_row_count_and_unit()
        shapes = [shape.pad(unit) for shape in self._plan_row_shapes()]
        is_fixed = (batch.rows.tokens.shape[1], batch.parent.shape[1]) in shapes
        return shapes if is_fixed and len(shapes) > 1 else []

    def _plan_row_shapes(self) -> list[RowShape]:
        if not self.step_limits:
            return []
        rows, unit = self._get_row_count_and_unit()
        work = self.rows_per_device * weights.count(weights.declare(self.params.spec))
        return self.step_limits.plan_row_shapes(
            row_length=self.row_length, rows=rows, unit=unit, work_per_token=work
        )

    def _get_row_count_and_unit(self) -> tuple[int, int]:
        with jax.set_mesh(self.mesh):
            return self.rows_per_device * shards("rows"), math.lcm(128, shards("length"))


@dataclass(frozen=True)
class _Head:
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Stored:
    """What a run folder says of its model, in model/model.toml."""

    spec: ModelSpec
    lora_rank: int
    lora_scale: float
    role: str
    heads: tuple[_Head, ...]
    vocabulary: str = ""  # the tokenizer's digest


def load_model(
    name: str,
    *,
    layout: str = "auto",
    rollout_layout: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    remat: Literal["auto", "on", "off"] = "auto",
    kernels: Literal["auto", "pallas", "xla", "reference"] = "auto",
    corpus: Iterable[str] | None = None,
    seed: int = 0,
    step: int | None = None,
    trainable: bool = True,
) -> Model:
    """Load a card, a Hugging Face id or folder, or a run folder (with its adapter merged).

    A from-scratch card gets fresh weights from `seed`, and a tokenizer trained on `corpus`.
    `step` names one of a run's checkpoints, in place of the latest.
    With `trainable=False`, matrices are read in the compute type and have no float32 copy.
    """
    hosts.start()
    _cache_compilations()
    run = epath.Path(name)
    stored = _read_stored(run) if manifest.read(run) else None
    source = None if stored else hub.locate(name)
    spec = (stored or source).spec  # type: ignore[union-attr]
    require_weights_fit(name, spec)
    mesh, rollout_mesh = _meshes(spec, layout, rollout_layout)
    compute = default_compute(spec, dtype, remat, kernels)
    matrix_dtype = "float32" if trainable else compute.dtype
    heads = None
    if source is None:
        assert stored is not None
        tokenizer = load_tokenizer(run / "model")
        if stored.vocabulary not in ("", tokenizer.digest()):
            raise UserError(
                f"{run / 'model'} holds another model's tokenizer. Restore the run's own."
            )
        tree, heads = _trained_weights(run, stored, mesh, step, matrix_dtype)
    elif not source.from_scratch:
        tokenizer, tree = source.tokenizer(), source.weights(mesh, matrix_dtype)
        heads = {name: hosts.place(head, mesh) for name, head in source.heads().items()} or None
    elif corpus is None:
        raise UserError(f"{name} has no weights. Train it, then give --model the run's folder.")
    else:
        tokenizer = train_tokenizer(corpus, spec.vocab_size)
        tree = weights.initialise(weights.declare(spec), jax.random.key(seed), mesh, matrix_dtype)
    words = min(tokenizer.words, spec.vocab_size)
    params = Params(spec, words, tree, heads=heads, compute=compute)
    role = stored.role if stored else source.role()  # type: ignore[union-attr]
    return Model(name, params, tokenizer, mesh, rollout_mesh, role)


def _meshes(spec: ModelSpec, layout: str, rollout_layout: str | None) -> tuple[Mesh, Mesh]:
    devices, slices = jax.device_count(), slice_count()
    training = choose_layout(layout, spec, devices, slices)
    if rollout_layout:
        rollout = choose_layout(rollout_layout, spec, devices, slices)
    else:
        rollout = choose_rollout_layout(spec, training, device_memory() or math.inf)
    return training.mesh(), rollout.mesh()


def default_compute(
    spec: ModelSpec,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    remat: Literal["auto", "on", "off"] = "auto",
    kernels: Literal["auto", "pallas", "xla", "reference"] = "auto",
) -> Compute:
    """Accelerators have fast bfloat16 and little memory. Some CPUs have the first."""
    accelerated = jax.default_backend() != "cpu"
    if dtype == "auto":
        pays = accelerated or (cpu.has_fast_bfloat16() and spec.width >= _BFLOAT16_WIDTH)
        dtype = "bfloat16" if pays else "float32"
    return Compute(dtype, accelerated if remat == "auto" else remat == "on", kernels)


def read_spec(name: str) -> ModelSpec:
    """The architecture of anything that `load_model` takes, without its weights."""
    run = epath.Path(name)
    return _read_stored(run).spec if manifest.read(run) else hub.locate(name).spec


def read_role(name: str) -> str:
    """The `Model.role` of anything that `load_model` takes, without its weights."""
    run = epath.Path(name)
    return _read_stored(run).role if manifest.read(run) else hub.locate(name).role()


def require_policy(name: str) -> None:
    """A verifier's trunk can be sampled, but its text would mean nothing."""
    if (role := read_role(name).partition(":")[0]) in VERIFIER_ROLES:
        raise UserError(
            f"{name} is a verifier ({role}): it scores solutions and does not write them. "
            "Use it with `reasonjax score --model` or `reasonjax eval --verifier`."
        )


def require_verifier(name: str, role: str | None = None) -> None:
    if (role or read_role(name)).partition(":")[0] not in VERIFIER_ROLES:
        raise UserError(
            f"{name} is not a verifier. Train one with the recipe orm, prm, reward-model, genrm "
            "or critic, and give that run's folder."
        )


def is_from_scratch(name: str) -> bool:
    return not manifest.read(epath.Path(name)) and hub.locate(name).from_scratch


def add_lora(model: Model, rank: int, alpha: float, key: jax.Array) -> Model:
    """Freeze the weights under a fresh adapter, which starts by changing nothing."""
    lora = weights.initialise(weights.declare_lora(model.params.spec, rank), key, model.mesh)
    return dataclasses.replace(
        model, params=model.params.replace(lora=lora, lora_scale=alpha / rank)
    )


def with_heads(model: Model, heads: dict[str, np.ndarray], role: str) -> Model:
    """The same trunk under other heads. A `score` of zeros starts by preferring nothing."""
    placed = {
        name: hosts.place(head.astype(np.float32), model.mesh) for name, head in heads.items()
    }
    return dataclasses.replace(model, params=model.params.replace(heads=placed or None), role=role)


def rollout_params(model: Model) -> Params:
    """The weights as the sampler wants them: merged, in the compute type, on its own mesh."""
    params = model.params
    if not weights.is_frozen(params):
        with jax.set_mesh(model.mesh):
            params = weights.frozen_copy(params)
    params = params.replace(heads=None)
    if model.rollout_mesh == model.mesh:
        return params
    # A program has one order of devices, so first move each shard, unchanged, into the rollout's.
    devices = model.rollout_mesh.devices.reshape(model.mesh.devices.shape)
    reordered = Mesh(devices, model.mesh.axis_names, axis_types=model.mesh.axis_types)
    moved = jax.device_put(
        params.weights, weights.shardings(weights.declare(params.spec), reordered)
    )
    with jax.set_mesh(model.rollout_mesh):
        return weights.lay_out_afresh(params.replace(weights=moved))


def describe_model(model: Model, run: epath.Path) -> None:
    """Write what a run folder needs, beside a checkpoint, to be loaded as a model."""
    params = model.params
    rank = params.lora["query"]["a"].shape[1] if params.lora else 0
    (run / "model").rmtree(missing_ok=True)  # of an attempt that never reached a checkpoint
    model.tokenizer.save(run / "model")
    heads = tuple(_Head(name, head.shape) for name, head in (params.heads or {}).items())
    stored = _Stored(
        params.spec, rank, params.lora_scale, model.role, heads, model.tokenizer.digest()
    )
    write_whole(run / "model/model.toml", tomli_w.dumps(to_table(stored)))


def _read_stored(run: epath.Path) -> _Stored:
    from reasonjax import checkpoint  # Orbax takes a second to import

    if checkpoint.latest_step(run / "checkpoints") is None:
        raise UserError(f"{run} has no checkpoint. If it is an unfinished run, resume it first.")
    try:
        return from_table(_Stored, tomllib.loads((run / "model/model.toml").read_text()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read {run / 'model/model.toml'}: {error}. Restore it.") from error


def _trained_weights(
    run: epath.Path, stored: _Stored, mesh: Mesh, step: int | None, matrix_dtype: Any
) -> tuple[Tree, Tree]:
    """The trunk's weights, and the heads."""
    from reasonjax import checkpoint

    folder = run / "checkpoints"
    declared = {"weights": weights.declare(stored.spec)}
    if stored.lora_rank:
        declared["lora"] = weights.declare_lora(stored.spec, stored.lora_rank)
    if stored.heads:
        declared["heads"] = weights.declare_heads({head.name: head.shape for head in stored.heads})
    step = checkpoint.latest_step(folder) if step is None else step
    targets = weights.abstract(declared, mesh)
    targets["weights"] = weights.abstract(declared["weights"], mesh, matrix_dtype)
    trees, _ = checkpoint.restore(folder, step or 0, targets)
    if not stored.lora_rank:
        return trees["weights"], trees.get("heads")
    with jax.set_mesh(mesh):
        heads, compute = trees.pop("heads", None), Compute(matrix_dtype)
        params = Params(stored.spec, 0, **trees, lora_scale=stored.lora_scale, compute=compute)
        merge_in_place = jax.jit(
            lambda base, adapter: weights.frozen_copy(adapter.replace(weights=base)).weights,
            donate_argnums=0,
        )
        return merge_in_place(params.weights, params.replace(weights=None)), heads


def _cache_compilations() -> None:
    """Keep compiled programs between runs, unless the user has chosen where."""
    if jax.config.jax_compilation_cache_dir is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "reasonjax/compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
