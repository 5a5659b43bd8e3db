import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding

from reasonjax.errors import UserError
from reasonjax.kernels.attention import tree_attention
from reasonjax.kernels.attention.mask import TreeMask, needed_blocks
from reasonjax.sharding.axes import partition
from reasonjax.sharding.layout import parse_layout
from tests.kernels.tpu_lowering import (
    STRICT_INTERPRETER,
    assert_kernel_fits,
    build_tpu_mesh,
    find_equations,
)

SCALE = 0.3
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def forest(rng, length, branching=0.03):
    """`end` and `position` of random trees in pre-order, followed by some padding."""
    end, position, path = np.arange(1, length + 1), np.zeros(length, int), []
    for token in range(length - rng.integers(length // 8 + 1)):
        if rng.random() < branching:
            path = path[: max(rng.integers(-2, len(path) + 1), 0)]
        position[token] = len(path)
        path.append(token)
        end[path] = token + 1
    return end, position


def group(prompt, answers, answer_length):
    """`end` and `position` of one prompt with its answers."""
    ends = prompt + answer_length * np.arange(1, answers + 1)
    end = np.concatenate([np.full(prompt, ends[-1]), ends.repeat(answer_length)])
    depths = np.tile(prompt + np.arange(answer_length), answers)
    return end, np.concatenate([np.arange(prompt), depths])


def example(rows, length, heads, kv_heads, head_dim, dtype=np.float32):
    """query, key, value, end, position, and a gradient for the output."""
    rng = np.random.default_rng(0)
    query, key, value, d_out = (
        rng.normal(size=(rows, length, count, head_dim)).astype(dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    end, position = np.stack([forest(rng, length) for _ in range(rows)], 1).astype(np.int32)
    return query, key, value, end, position, d_out


def visible(end, position, window):
    i, j = np.indices((len(end), len(end)))
    return (j <= i) & (i < end[j]) & (position[i] - position[j] < (window or np.inf))


def in_float64(query, key, value, end, position, d_out, window=None, cap=None):
    """The output and its three gradients, a head at a time in NumPy."""
    query, key, value, d_out = (x.astype(np.float64) for x in (query, key, value, d_out))
    out, dq, dk, dv = (np.zeros_like(x) for x in (query, query, key, value))
    for row, head in np.ndindex(query.shape[0], query.shape[2]):
        own, shared = np.s_[row, :, head], np.s_[row, :, head * key.shape[2] // query.shape[2]]
        raw = SCALE * query[own] @ key[shared].T
        scores, slope = (cap * np.tanh(raw / cap), np.cosh(raw / cap) ** -2) if cap else (raw, 1)
        scores = np.where(visible(end[row], position[row], window), scores, -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        d_weights = d_out[own] @ value[shared].T
        d_raw = slope * weights * (d_weights - (weights * d_weights).sum(1, keepdims=True))
        out[own], dq[own] = weights @ value[shared], SCALE * d_raw @ key[shared]
        dk[shared] += SCALE * d_raw.T @ query[own]
        dv[shared] += weights.T @ d_out[own]
    return out, dq, dk, dv


@functools.partial(jax.jit, static_argnames=("cap", "implementation"))
def with_gradients(query, key, value, end, position, d_out, **options):
    attend = functools.partial(tree_attention, end=end, position=position, scale=SCALE, **options)
    out, pull_back = jax.vjp(attend, query, key, value)
    return out, *pull_back(d_out)


def check(inputs, implementation, tolerance=1e-5, **options):
    results = with_gradients(*inputs, implementation=implementation, **options)
    for result, expected in zip(results, in_float64(*inputs, **options), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, inputs[0].dtype)
        error = np.abs(np.asarray(result, np.float64) - expected).max()
        assert error <= tolerance * max(np.abs(expected).max(), 1)


def shapes(rows, length, heads=8, kv_heads=2, head_dim=128, dtype=jnp.bfloat16):
    query = jax.ShapeDtypeStruct((rows, length, heads, head_dim), dtype)
    key = jax.ShapeDtypeStruct((rows, length, kv_heads, head_dim), dtype)
    tokens = jax.ShapeDtypeStruct((rows, length), jnp.int32)
    return query, key, key, tokens, tokens, query


@pytest.mark.parametrize("implementation", ["reference", "xla", "pallas"])
@pytest.mark.parametrize("options", [{}, {"window": 37, "cap": 2.0}])
def test_values_and_gradients_match_float64(implementation, options):
    check(example(2, 300, 6, 2, 24), implementation, **options)


@pytest.mark.parametrize("implementation", ["xla", slow("pallas"), slow("reference")])
def test_bfloat16_is_as_close_as_its_rounding(implementation):
    check(example(1, 200, 4, 2, 32, jnp.bfloat16), implementation, tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["auto", "pallas"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1, 16), (6, 129, 32, 4, 16), (2, 1100, 2, 2, 256), (1, 4100, 1, 1, 16)]
)
def test_every_block_size_matches_float64(implementation, shape):
    check(example(*shape), implementation)


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_large_scores_do_not_overflow(implementation):
    query, *others = example(2, 300, 6, 2, 24)
    check((100 * query, *others), implementation, tolerance=2e-4)


def test_siblings_see_their_parent_and_not_each_other():
    zeros, value = np.zeros((1, 4, 1, 1), np.float32), np.float32([1, 3, 7, 20]).reshape(1, 4, 1, 1)
    out = tree_attention(
        zeros, zeros, value, np.array([[3, 2, 3, 4]]), np.array([[0, 1, 1, 0]]), scale=1.0
    )
    np.testing.assert_allclose(out.ravel(), [1, (1 + 3) / 2, (1 + 7) / 2, 20])


@pytest.mark.parametrize("implementation", ["xla", "pallas"])
def test_editing_one_example_leaves_its_neighbours_unchanged(implementation):
    *arrays, _, _, d_out = example(2, 300, 6, 2, 24)
    end, position = (np.tile(x, (2, 1)).astype(np.int32) for x in group(0, 3, 100))
    middle = (np.arange(300) // 100 == 1)[:, None, None]
    before, after = (
        np.concatenate(
            with_gradients(*inputs, end, position, d_out, implementation=implementation), 2
        )
        for inputs in (arrays, [np.where(middle, 1 - 5 * x, x) for x in arrays])
    )
    np.testing.assert_array_equal((before != after).any((0, 2, 3)), middle.ravel())


@pytest.mark.parametrize("implementation", ["auto", slow("pallas")])
def test_layers_with_their_own_windows_run_in_a_checkpointed_scan(implementation):
    query, key, value, end, position, d_out = example(1, 160, 2, 1, 16)

    def gradients(implementation):
        def loss(query, key, value):
            @jax.checkpoint
            def layer(x, window):
                options = {"scale": SCALE, "window": window, "implementation": implementation}
                return x + tree_attention(x, key, value, end, position, **options), None

            return (jax.lax.scan(layer, query, np.int32([1, 20, 2**31 - 1]))[0] * d_out).sum()

        return np.concatenate(jax.jit(jax.grad(loss, (0, 1, 2)))(query, key, value), 2)

    np.testing.assert_allclose(gradients(implementation), gradients("reference"), atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 150, 2, 1, 24), {}), slow((2, 270, 4, 2, 20), {"window": 9, "cap": 3.0})],
)
def test_the_kernel_passes_the_strict_interpreter(shape, options, capfd):
    with pltpu.force_tpu_interpret_mode(STRICT_INTERPRETER):
        check(example(*shape), "pallas", **options)
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("layout", "implementation", "shape"),
    [
        ("fsdp=2,sequence=2,tensor=2", "auto", (2, 200, 4, 2, 16)),
        # More shards than key heads.
        slow("sequence=2,tensor=4", "pallas", (1, 280, 8, 2, 16)),
        # Neither the rows nor the heads divide.
        ("data=2,sequence=2,tensor=2", "xla", (1, 64, 3, 3, 16)),
        slow("sequence=8", "xla", (2, 328, 4, 2, 16)),
        slow("sequence=8", "pallas", (2, 328, 4, 2, 16)),
        slow("data=2,fsdp=4", "auto", (8, 160, 2, 1, 16)),
        # Three key heads over two shards, and a length that does not divide.
        slow("sequence=4,tensor=2", "auto", (1, 150, 6, 3, 16)),
    ],
)
def test_a_mesh_changes_nothing(layout, implementation, shape):
    with jax.set_mesh(parse_layout(layout, 8).mesh()):
        check(example(*shape), implementation, window=50)


@pytest.mark.slow
def test_bfloat16_runs_on_a_mesh():
    with jax.set_mesh(parse_layout("fsdp=2,sequence=2,tensor=2", 8).mesh()):
        check(example(2, 200, 4, 1, 16, jnp.bfloat16), "auto", tolerance=2e-2)


def kernels_when_lowered(arguments, platform="tpu", **options):
    lowered = with_gradients.trace(*arguments, **options).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("@tpu_custom_call")


@pytest.mark.parametrize(
    "kind", ["TPU v4", slow("TPU v5 lite"), slow("TPU v5p"), slow("TPU v6 lite"), "TPU7x"]
)
def test_the_kernels_lower_for_each_tpu(kind):
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind)):
        assert kernels_when_lowered(shapes(1, 65_536), window=4096, cap=50.0) == 3
        ragged = shapes(3, 100, 9, 3, 24, jnp.float32)
        assert kernels_when_lowered(ragged, implementation="pallas") == 3


def test_auto_lowers_to_plain_xla_for_a_gpu():
    assert kernels_when_lowered(shapes(1, 512), "cuda") == 0


def test_the_kernels_lower_for_a_pod():
    mesh = build_tpu_mesh("TPU v5p", (2, 8, 4, 4))
    sharding = NamedSharding(mesh, partition("rows", "length"))
    arguments = [x.update(sharding=sharding) for x in shapes(16, 32_768, 32, 8)]
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(with_gradients, platforms=["tpu"])(*arguments)
    assert exported.nr_devices == 256
    assert exported.mlir_module().count("@tpu_custom_call") == 3


@pytest.mark.parametrize(
    ("kind", "block_size"),
    [
        ("TPU v4", 512),
        ("TPU v5 lite", 512),
        ("TPU v5p", 512),
        ("TPU v6 lite", 1024),
        ("TPU7x", 1024),
    ],
)
def test_largest_blocks_fit_each_tpu_generation(kind, block_size):
    arguments = shapes(1, 65_536, head_dim=256, dtype=jnp.float32)
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind)):
        jaxpr = with_gradients.trace(*arguments, window=9, cap=9.0).jaxpr
    calls = list(find_equations(jaxpr, "pallas_call"))
    assert len(calls) == 3
    for call in calls:
        assert_kernel_fits(call, kind)
        scores = next(find_equations(call.params["jaxpr"], "dot_general")).outvars[0].aval
        assert scores.shape == (block_size, block_size)


def test_scratch_memory_is_linear_in_the_row():
    def scratch(length):
        arguments = shapes(1, length, 2, 1, 64, jnp.float32)
        lowered = with_gradients.lower(*arguments, implementation="xla")
        return lowered.compile().memory_analysis().temp_size_in_bytes

    long = scratch(65_536)
    assert long <= 8 * scratch(8192)
    assert long <= 4 * 65_536 * 2 * 64 * 4  # four times the queries


def tree_mask(end, position, window=None, offset=0):
    return TreeMask(end[None], position[None], position[None, offset:], offset, window)


@pytest.mark.parametrize(
    ("query_block", "key_block", "offset"), [(8, 8, 0), (16, 1, 7), (4, 16, 21)]
)
@given(seed=st.integers(0, 2**32), window=st.none() | st.integers(1, 20))
def test_no_needed_block_is_skipped(query_block, key_block, offset, seed, window):
    end, position = forest(np.random.default_rng(seed), 61, branching=0.15)
    mask = tree_mask(end, position, window, offset)
    kept = np.asarray(jax.jit(needed_blocks, static_argnums=(1, 2))(mask, query_block, key_block))
    i, j = visible(end, position, window)[offset:].nonzero()
    needed = np.zeros_like(kept)
    needed[0, i // query_block, j // key_block] = True
    assert kept[needed].all()
    if window is None:
        np.testing.assert_array_equal(kept, needed)


def test_long_answers_cost_what_their_trees_need():
    end, position = group(200, 16, 4096)
    kept = jax.jit(
        functools.partial(needed_blocks, tree_mask(end, position)), static_argnums=(0, 1)
    )
    # Each answer spans 9 blocks. It shares the first with the answer before, and the other 8
    # also see the prompt's block. A causal row of 129 blocks would need 8,385 pairs.
    assert kept(512, 512).sum() == 45 + 15 * (44 + 8)
    # Token by token, a block needs only itself and the ancestors of its first token.
    assert kept(256, 1).sum() == len(end) + position[::256].sum()


def test_an_unknown_implementation_is_refused():
    with pytest.raises(UserError, match="Did you mean 'pallas'"):
        tree_attention(*example(1, 8, 2, 1, 4)[:5], scale=1.0, implementation="palas")


def test_key_heads_must_divide_the_heads():
    with pytest.raises(UserError, match="kv_heads divides heads"):
        tree_attention(*example(1, 8, 3, 2, 4)[:5], scale=1.0)
