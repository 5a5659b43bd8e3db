"""Compare the kernels with their references on the hardware at hand, values and gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh

from reasonjax.errors import UserError
from reasonjax.kernels.attention import tree_attention
from reasonjax.kernels.logprobs import token_stats
from reasonjax.kernels.logprobs.blocks import configured_blocks
from reasonjax.kernels.paged_attention import Segment, build_page_reads, paged_attention
from reasonjax.kernels.paged_attention.dispatch import select_implementation
from reasonjax.sharding.axes import MESH_AXES

# Errors are relative to an array's largest value. Accelerators round the operands of a matrix
# product even in float32, so only float32 on a CPU can be held to the tightest bound.
ROUNDED, UNROUNDED, CPU_FLOAT32 = 3e-2, 2e-3, 1e-4


@dataclass(frozen=True)
class KernelCheck:
    kernel: str
    implementation: str
    dtype: str
    value_error: float | None = None
    gradient_error: float | None = None  # None also for a kernel that has no gradient
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


@dataclass(frozen=True)
class _Case:
    kernel: str
    function: Callable[..., Array]  # of the implementation, then the inputs
    inputs: list[np.ndarray]
    value_tolerance: float
    has_gradient: bool = True


def check_kernels(implementations: Sequence[str] | None = None) -> list[KernelCheck]:
    """Check each kernel on one device of this host. Off a TPU, Pallas is interpreted.

    The default is `xla` and `pallas`, and on a GPU also `auto`, which may select neither.
    """
    if implementations is None:
        implementations = ["xla", "pallas", *(["auto"] if jax.default_backend() == "gpu" else [])]
    device = np.array(jax.local_devices()[:1]).reshape([1] * len(MESH_AXES))
    checks = []
    with jax.set_mesh(Mesh(device, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))):
        for case in _build_cases():
            with jax.default_matmul_precision("highest"):
                expected = _evaluate(case, "reference", "float32")
            for implementation in implementations:
                for dtype in "float32", "bfloat16":
                    checks.append(_check(case, implementation, dtype, expected))
    return checks


def require_working_kernels(implementation: str) -> None:
    """Refuse to go on if the kernels that `implementation` selects here are wrong."""
    if implementation == "reference":
        return
    for check in check_kernels([implementation]):
        if not check.passed:
            xla_works = implementation != "xla" and all(c.passed for c in check_kernels(["xla"]))
            raise UserError(
                f"The {implementation} {check.kernel} kernel fails in {check.dtype} on "
                f"{jax.local_devices()[0].device_kind}: {check.failure}\n"
                f"Run with --kernels {'xla' if xla_works else 'reference'}. "
                "`reasonjax doctor` lists every check."
            )


def _check(case: _Case, implementation: str, dtype: str, expected: list[np.ndarray]) -> KernelCheck:
    result = partial(KernelCheck, case.kernel, implementation, dtype)
    try:
        found = _evaluate(case, implementation, dtype)
    except Exception as error:  # the TPU compiler's refusals share no narrower type
        return result(failure=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    if not all(np.isfinite(array).all() for array in found):
        return result(failure="it gives NaN or infinity")
    values, *gradients = (
        float(np.abs(got - want).max() / np.abs(want).max())
        for got, want in zip(found, expected, strict=True)
    )
    tight = dtype == "float32" and jax.default_backend() == "cpu"
    gradient_error, failure = max(gradients, default=None), None
    if not values <= (CPU_FLOAT32 if tight else case.value_tolerance):
        failure = f"its values differ from the reference's by {values:.1e}"
    elif gradient_error is not None and not gradient_error <= (CPU_FLOAT32 if tight else ROUNDED):
        failure = f"its gradients differ from the reference's by {gradient_error:.1e}"
    return result(values, gradient_error, failure)


def _evaluate(case: _Case, implementation: str, dtype: str) -> list[np.ndarray]:
    """The output, then the gradient of a weighted sum of it with respect to each input."""

    @jax.jit
    def run(*inputs: Array) -> list[Array]:
        if not case.has_gradient:
            return [case.function(implementation, *inputs)]
        output, pull_back = jax.vjp(partial(case.function, implementation), *inputs)
        weights = _normal(0, *output.shape).astype(output.dtype)
        return [output, *pull_back(weights)]

    results = run(*(array.astype(jnp.dtype(dtype)) for array in case.inputs))
    return [np.asarray(array).astype(np.float32) for array in results]


def _build_cases() -> list[_Case]:
    # Two sequences share four pages, and the longest spans several blocks of the kernel.
    page_lists = [[7, 2, 5, 0, 9], [7, 2, 5, 0, 11, 3], [8], [*range(12, 32)]]
    return [
        _build_logprobs_case(),
        _build_attention_case(),
        _build_paged_case("paged decode", [Segment(1, pages) for pages in page_lists], 8, 128),
        _build_paged_case("paged prefill", [Segment(50, pages) for pages in page_lists], 128, 64),
    ]


def _build_logprobs_case() -> _Case:
    """Several blocks with a ragged edge along every axis, and all the options."""
    blocks = configured_blocks()
    tokens, vocabulary, width = blocks.tokens + 21, blocks.chunk + 300, blocks.width + 64
    words = vocabulary - 50
    targets = np.linspace(0, words - 1, tokens, dtype=np.int32)
    ref_hidden, ref_head = _normal(1, tokens, 128), _normal(2, vocabulary, 128) / 8

    def function(implementation: str, hidden: Array, head: Array) -> Array:
        reference = (jnp.asarray(array, head.dtype) for array in (ref_hidden, ref_head))
        stats = token_stats(
            *(hidden, head, jnp.asarray(targets), *reference),
            temperature=0.7,
            logit_cap=10.0,
            words=words,
            implementation=implementation,
        )
        return jnp.stack(jax.tree.leaves(stats))

    inputs = [_normal(3, tokens, width), _normal(4, vocabulary, width) / 16]
    return _Case("log-probability", function, inputs, UNROUNDED)


def _build_attention_case() -> _Case:
    """A prompt with three answers, in a row of several blocks."""
    prompt, answer, length = 100, 200, 700
    index = np.arange(length, dtype=np.int32)[None]
    depth = (index - prompt) % answer
    end = np.where(index < prompt, length, index - depth + answer)
    position = np.where(index < prompt, index, prompt + depth)

    def function(implementation: str, query: Array, key: Array, value: Array) -> Array:
        arrays = query, key, value, jnp.asarray(end), jnp.asarray(position)
        return tree_attention(
            *arrays, scale=0.125, window=250, cap=10.0, implementation=implementation
        )

    inputs = [_normal(seed, 1, length, heads, 64) for seed, heads in ((1, 4), (2, 2), (3, 2))]
    return _Case("attention", function, inputs, ROUNDED)


def _build_paged_case(name: str, segments: list[Segment], tile_size: int, head_dim: int) -> _Case:
    """Return a case of two tiles, in which each sequence ends inside its last page."""
    query_count, page_count, page_size, kv_heads = 2 * tile_size, 32, 128, 2
    lengths = [len(segment.pages) * page_size - 37 for segment in segments]
    positions = np.concatenate(
        [np.arange(n - s.query_count, n) for n, s in zip(lengths, segments, strict=True)]
    )
    positions = np.pad(positions, (0, query_count - len(positions))).astype(np.int32)

    def attend(implementation: str, query: Array, pages: Array) -> Array:
        reads = build_page_reads(
            segments,
            query_count=query_count,
            page_size=page_size,
            page_count=page_count,
            tile_size=tile_size,
            separate_private=select_implementation(implementation) == "xla",
        )
        layout = jax.tree.map(lambda array: array[None], (positions, reads))
        return paged_attention(
            query, pages, *layout, scale=0.125, window=2200, cap=10.0, implementation=implementation
        )

    query = _normal(1, 1, query_count, 2 * kv_heads, head_dim)
    pages = _normal(2, 1, page_count, kv_heads, page_size, 2 * head_dim)
    return _Case(name, attend, [query, pages], ROUNDED, has_gradient=False)


def _normal(seed: int, *shape: int) -> np.ndarray:
    """Random values that bfloat16 holds exactly, so that one reference serves both types."""
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16).astype(np.float32)
