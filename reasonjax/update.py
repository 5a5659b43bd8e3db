"""The one update step: gradients summed over micro-batches, clipped, and applied by AdamW."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from reasonjax import cpu
from reasonjax.batch import Array, Batch
from reasonjax.bin_packing import RowShape
from reasonjax.nn.params import Params, Tree, Weight, declare_fields, frozen_copy, lay_out
from reasonjax.nn.work import record_work
from reasonjax.sharding import hosts
from reasonjax.sharding.axes import constrain, map_replicas

# (policy, reference, batch) -> each term's loss, and things to measure at each term.
# It must be hashable, as a function or a frozen dataclass is: it keys the compiled program.
type Loss = Callable[[Params, Params | None, Batch], tuple[jax.Array, dict[str, jax.Array]]]

_MIN_EIGEN_WIDTH = 512
_TABLES = ("embedding", "output")


@dataclass(frozen=True)
class Optimiser:
    max_gradient_norm: float = 1.0  # 0 does not clip
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999


class State(NamedTuple):
    params: Params
    moments: optax.ScaleByAdamState
    reference: Params | None  # under LoRA, it may be the very arrays of `params.weights`


class Sums(NamedTuple):
    """What adds up over micro-batches. Measures whose names end in `_max` take the maximum."""

    gradients: Tree
    measures: dict[str, jax.Array]


def initial_state(
    params: Params, mesh: Mesh, *, with_reference: bool, refreshed: bool = False
) -> State:
    """A reference that is `refreshed` will take in the adapter, and so needs its own arrays."""
    with jax.set_mesh(mesh):
        reference = None
        if with_reference:
            shares = params.lora and not refreshed
            reference = params.replace(lora=None, heads=None) if shares else frozen_copy(params)
        return State(params, _zero_moments(params), reference)


@jax.jit
def _zero_moments(params: Params) -> optax.ScaleByAdamState:
    zeros = optax.scale_by_adam().init(params.trainable)
    return _laid_out(params, zeros)


def _laid_out(params: Params, moments: Tree) -> optax.ScaleByAdamState:
    count, mu, nu = moments
    return optax.ScaleByAdamState(constrain(count), lay_out(params, mu), lay_out(params, nu))


def update(
    state: State,
    batches: Sequence[Batch],
    loss: Loss,
    optimiser: Optimiser,
    learning_rate: float,
    mesh: Mesh,
    shapes: Sequence[RowShape] = (),
) -> tuple[State, dict[str, float]]:
    """One step on `sum(weight * loss)`. It reuses the memory of `state`, which is then spent."""
    sums = accumulate(state.params, state.reference, batches, loss, mesh, shapes)
    with jax.set_mesh(mesh):
        # `apply` takes over the arrays that it is given, and frozen weights must survive it.
        changing = state.params.replace(weights=None) if state.params.lora else state.params
        changed, moments, measures = apply(
            changing, state.moments, sums, learning_rate, optimiser=optimiser
        )
    params = state.params.with_trainable(changed)
    metrics = {name: float(value) for name, value in jax.device_get(measures).items()}
    return State(params, moments, state.reference), metrics


def accumulate(
    params: Params,
    reference: Params | None,
    batches: Sequence[Batch],
    loss: Loss,
    mesh: Mesh,
    shapes: Sequence[RowShape] = (),
) -> Sums:
    """Sum gradients over `batches`, in a host loop so that their count can vary without compiling.

    The program is also compiled, but not run, for each of `shapes`.
    """
    all_measures = []
    with jax.set_mesh(mesh), params.compute.precision():
        accumulator = create_accumulator(params)
        program = tune_for_cpu(
            add_gradients, params, static_argnames="loss", donate_argnames="accumulator"
        )
        lower = partial(program.lower, accumulator, params, reference, loss=loss)
        precompile(lower, batches[0], shapes, mesh)
        for batch in batches:
            # A backward pass costs two forward ones, or one where the weights are frozen.
            passes = 2 + (not params.lora) + bool(reference and batch.reference_states is None)
            record_work(params.spec, *count_tokens_and_terms(batch), passes)
            accumulator, measures = program(
                accumulator, params, reference, place_batch(batch, mesh), loss=loss
            )
            all_measures.append(measures)
        reduced = reduce_gradients(accumulator, params)
    return Sums(reduced, functools.reduce(merge_measures, jax.device_get(all_measures)))


def tune_for_cpu(program: Any, params: Params, **jit_options: str) -> Any:
    """`program`, compiled with Eigen's matmuls in place of YNNPACK's where those are faster.

    That was measured for large float32 matmuls with AVX2. `jit_options` are `program`'s own.
    """
    is_large_float32 = params.compute.dtype == "float32" and params.spec.width >= _MIN_EIGEN_WIDTH
    if jax.default_backend() == "cpu" and is_large_float32 and cpu.has_only_avx2():
        return _jit_with_eigen(program, **jit_options)
    return program


@functools.cache
def _jit_with_eigen(program: Any, **jit_options: Any) -> Any:
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return jax.jit(program, compiler_options=options, **jit_options)


def precompile(
    lower: Callable[[Batch], jax.stages.Lowered],
    batch: Batch,
    shapes: Sequence[RowShape],
    mesh: Mesh,
) -> None:
    """Compile, in parallel, what `lower` returns for a batch like `batch` in each of `shapes`.

    JAX caches lowering and compilation, so later calls compile nothing.
    """
    if not shapes:
        return
    placed = place_batch(batch, mesh)

    def resize(tree: Tree, size: int) -> Tree:
        def describe(array: jax.Array) -> jax.ShapeDtypeStruct:
            shape = len(array), size, *array.shape[2:]
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=array.sharding)

        return jax.tree.map(describe, tree)

    lowered = [
        lower(resize(placed, shape.slots)._replace(rows=resize(placed.rows, shape.length)))
        for shape in shapes
    ]
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda computation: computation.compile(), lowered))


def count_tokens_and_terms(batch: Batch) -> tuple[int, int]:
    """Approximate counts of the tokens and terms that are not padding."""
    return int(np.count_nonzero(batch.rows.position)), int(np.count_nonzero(batch.parent))


def place_batch(batch: Batch, mesh: Mesh) -> Batch:
    def place(array: Array) -> jax.Array:
        return array if isinstance(array, jax.Array) else hosts.place(array, mesh, "rows", "length")

    return jax.tree.map(place, batch)


def _get_replica_count() -> int:
    return jax.sharding.get_abstract_mesh().shape.get("data", 1)


def _get_replica_axis(parameter: jax.Array) -> int:
    """Where the accumulator indexes replicas. Axis 0 of a stack of layers is the scan's."""
    return int(parameter.ndim > 1)


def _constrain_accumulator(accumulator: Tree, params: Params) -> Tree:
    def constrain_array(array: jax.Array, parameter: jax.Array, weight: Weight) -> jax.Array:
        axis = _get_replica_axis(parameter)
        return constrain(array, *weight.axes[:axis], "replicas", *weight.axes[axis:])

    declared = declare_fields(params, accumulator)
    return jax.tree.map(constrain_array, accumulator, params.trainable, declared)


@jax.jit
def create_accumulator(params: Params) -> Tree:
    """Zero gradients, with an axis for the data-parallel replicas if there are several."""
    replica_count = _get_replica_count()
    if replica_count == 1:
        return lay_out(params, optax.tree.zeros_like(params.trainable))

    def create_zeros(parameter: jax.Array) -> jax.Array:
        axis, shape = _get_replica_axis(parameter), parameter.shape
        return jnp.zeros((*shape[:axis], replica_count, *shape[axis:]), parameter.dtype)

    return _constrain_accumulator(jax.tree.map(create_zeros, params.trainable), params)


@partial(jax.jit, static_argnames="loss", donate_argnames="accumulator")
def add_gradients(
    accumulator: Tree, params: Params, reference: Params | None, batch: Batch, *, loss: Loss
) -> tuple[Tree, dict[str, jax.Array]]:
    """Add one micro-batch's gradients to `accumulator` in place, and return it with the measures.

    Each replica adds to its own part, so no gradient crosses the `data` axis.
    """
    replica_count = _get_replica_count()
    if replica_count == 1:
        return _add_local_gradients(accumulator, params, reference, batch, loss)

    def add_on_replica(part: Tree, rows: Batch) -> tuple[Tree, dict[str, jax.Array]]:
        return _add_local_gradients(part, params, reference, rows, loss)

    split = jax.tree.map(lambda array: array.reshape(replica_count, -1, *array.shape[1:]), batch)
    axes = jax.tree.map(_get_replica_axis, params.trainable), 0
    accumulator, measures = map_replicas(add_on_replica, axes, accumulator, split)
    totals = {name: _reduce_measure(name, values) for name, values in measures.items()}
    return _constrain_accumulator(accumulator, params), totals


def _add_local_gradients(
    accumulator: Tree, params: Params, reference: Params | None, batch: Batch, loss: Loss
) -> tuple[Tree, dict[str, jax.Array]]:
    weight = batch.values["weight"]
    is_trained = weight != 0

    def compute_objective(trainable: Tree) -> tuple[jax.Array, dict[str, jax.Array]]:
        # Gradient refs cannot enter the log-prob kernel's `shard_map`, and would turn the
        # embedding's scatter of rows into one of elements. A copy gives those tables a plain sum.
        if weights := trainable.get("weights"):
            tables = {name: jnp.copy(weights[name]) for name in _TABLES if name in weights}
            trainable = trainable | {"weights": weights | tables}
        losses, measures = loss(params.with_trainable(trainable), reference, batch)
        return jnp.sum(weight * losses, where=is_trained), measures

    total, backward, measures = jax.vjp(compute_objective, params.trainable, has_aux=True)
    # With refs, the backward scan adds each layer's gradient to its slice of the accumulator.
    refs = jax.tree.map(jax.new_ref, accumulator)
    backward.with_refs(refs)(jnp.ones_like(total))  # type: ignore[attr-defined]
    totals = {name: _reduce_measure(name, values, is_trained) for name, values in measures.items()}
    totals |= {"loss": total, "tokens": is_trained.sum()}
    return lay_out(params, jax.tree.map(jax.freeze, refs)), totals


def reduce_gradients(accumulator: Tree, params: Params) -> Tree:
    """Sum `accumulator` over the data-parallel replicas: the step's one reduction across them."""
    return accumulator if _get_replica_count() == 1 else _sum_replicas(accumulator, params)


@jax.jit
def _sum_replicas(accumulator: Tree, params: Params) -> Tree:
    axes = jax.tree.map(_get_replica_axis, params.trainable)
    return lay_out(params, jax.tree.map(jnp.sum, accumulator, axes))


def _reduce_measure(name: str, values: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    return (jnp.max if name.endswith("_max") else jnp.sum)(values, where=mask, initial=0)


def merge_measures(first: dict[str, Array], second: dict[str, Array]) -> dict[str, Array]:
    """Combine two micro-batches' measures: with NumPy on the host, so that nothing compiles."""

    def merge(name: str, a: Array, b: Array) -> Array:
        return a.__array_namespace__().maximum(a, b) if name.endswith("_max") else a + b

    return {name: merge(name, value, second[name]) for name, value in first.items()}


@partial(jax.jit, static_argnames="optimiser", donate_argnames=("params", "moments"))
def apply(
    params: Params,
    moments: optax.ScaleByAdamState,
    sums: Sums,
    learning_rate: float,
    *,
    optimiser: Optimiser,
) -> tuple[Tree, optax.ScaleByAdamState, dict[str, jax.Array]]:
    """New trainable fields, moments and metrics. A non-finite step changes nothing."""
    trainable, norm = params.trainable, optax.tree.norm(sums.gradients)
    limit = optimiser.max_gradient_norm
    clipped = optax.tree.scale(jnp.minimum(1, limit / norm) if limit else 1, sums.gradients)
    adam = optax.scale_by_adam(optimiser.beta1, optimiser.beta2)
    direction, new_moments = adam.update(clipped, moments)

    def step(path: jax.tree_util.KeyPath, weight: jax.Array, change: jax.Array) -> jax.Array:
        is_matrix = not jax.tree_util.keystr(path, simple=True).endswith(("norm", "bias"))
        return weight - learning_rate * (change + is_matrix * optimiser.weight_decay * weight)

    finite = jnp.isfinite(norm) & jnp.isfinite(sums.measures["loss"])
    stepped = jax.tree.map_with_path(step, trainable, direction)
    trainable, moments = optax.tree.where(finite, (stepped, new_moments), (trainable, moments))
    metrics = _means(sums.measures) | {"gradient_norm": norm, "skipped": ~finite}
    return lay_out(params, trainable), _laid_out(params, moments), metrics


def _means(measures: dict[str, jax.Array]) -> dict[str, jax.Array]:
    tokens = jnp.maximum(measures["tokens"], 1)
    return {
        name: value if name in ("loss", "tokens") or name.endswith("_max") else value / tokens
        for name, value in measures.items()
    }
