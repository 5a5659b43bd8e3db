import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding

from reasonjax.errors import UserError
from reasonjax.kernels import token_kl, token_logprobs, token_stats
from reasonjax.kernels.logprobs.blocks import Blocks, configured_blocks
from reasonjax.kernels.logprobs.pallas import estimate_vmem_bytes
from reasonjax.sharding.axes import partition
from reasonjax.sharding.layout import parse_layout
from tests.kernels.tpu_lowering import (
    STRICT_INTERPRETER,
    TPU_INFO,
    assert_kernel_fits,
    build_tpu_mesh,
    find_equations,
)

SMALL = Blocks(chunk=256, tokens=128, words=128, width=128, kept=0)
slow = partial(pytest.param, marks=pytest.mark.slow)


def example(tokens, vocabulary, width=24, ref_width=16, dtype="float32", words=None):
    """The five arrays of `token_stats`, and a weight for each token of each of its results."""
    random = np.random.default_rng(0)

    def model(width):
        hidden = random.normal(size=(*tokens, width))
        head = random.normal(size=(vocabulary, width)) * 2 / width**0.5
        head[words or vocabulary :] *= 100  # padding rows would dominate if they counted
        return jnp.asarray(hidden, dtype), jnp.asarray(head, dtype)

    targets = random.integers(0, words or vocabulary, tokens)
    targets.flat[0], targets.flat[-1] = 0, (words or vocabulary) - 1
    weights = random.normal(size=(4, *tokens)).astype("float32")
    return (*model(width), targets, *model(ref_width)), weights


def abstract(tokens, vocabulary, width, dtype="float32"):
    hidden = jax.ShapeDtypeStruct((*tokens, width), dtype)
    head = jax.ShapeDtypeStruct((vocabulary, width), dtype)
    arrays = hidden, head, jax.ShapeDtypeStruct(tokens, "int32"), hidden, head
    return arrays, jax.ShapeDtypeStruct((4, *tokens), "float32")


def differentiated(stats=token_stats, argnums=(0, 1), **options):
    """A function that gives the results, and the gradients of their weighted sum."""

    def run(arrays, weights):
        def loss(*arrays):
            results = stats(*arrays, **options)
            terms = [(w * r).sum() for w, r in zip(weights, results, strict=True) if r is not None]
            return sum(terms), tuple(results)

        gradients, results = jax.grad(loss, argnums, has_aux=True)(*arrays)
        return *results, *gradients

    return jax.jit(run)


def textbook(hidden, head, targets, ref_hidden=None, ref_head=None, **options):
    def log_softmax(hidden, head):
        logits = hidden @ head[: options.get("words")].T
        if cap := options.get("logit_cap"):
            logits = cap * jnp.tanh(logits / cap)
        return jax.nn.log_softmax(logits / options.get("temperature", 1))

    def pick(logp):
        return jnp.take_along_axis(logp, targets[..., None], -1)[..., 0]

    logp = log_softmax(hidden, head)
    entropy = -(jnp.exp(logp) * logp).sum(-1)
    if ref_hidden is None:
        return pick(logp), entropy, None, None
    logq = log_softmax(ref_hidden, ref_head)
    kl = (jnp.exp(logp) * (logp - logq)).sum(-1) if options.get("exact_kl", True) else None
    return pick(logp), entropy, pick(logq), kl


def assert_matches_float64(found, arrays, weights, **options):
    with jax.enable_x64():
        wide = [np.asarray(a, int if i == 2 else "float64") for i, a in enumerate(arrays)]
        expected = jax.device_get(differentiated(textbook, **options)(wide, weights))
    assert expected[0].dtype == np.float64
    for index, (got, want) in enumerate(zip(found, expected, strict=True)):
        if want is None:
            assert got is None
            continue
        assert got.dtype == (jnp.float32 if index < 4 else arrays[0].dtype)
        tolerance = 1e-5 if got.dtype == jnp.float32 else 1e-2
        atol = tolerance * max(np.abs(want).max(), 1)
        np.testing.assert_allclose(np.asarray(got, "float64"), want, rtol=0, atol=atol)


@pytest.mark.parametrize("implementation", ["auto", "pallas", "xla", "reference"])
def test_values_computed_by_hand(implementation):
    # At temperature 2, p = (1/4, 3/4) and q = (1/2, 1/2).
    hidden, head = jnp.ones((1, 1)), 2 * jnp.log(jnp.array([[1.0], [3.0]]))
    options = {"temperature": 2.0, "implementation": implementation}
    logprob = token_logprobs(hidden, head, jnp.array([1]), **options)
    kl = token_kl(hidden, head, hidden, 0 * head, **options)
    np.testing.assert_allclose(logprob, [np.log(0.75)], rtol=1e-5)
    np.testing.assert_allclose(kl, [0.25 * np.log(0.5) + 0.75 * np.log(1.5)], rtol=1e-5)


@pytest.mark.parametrize(
    ("implementation", "tokens", "vocabulary", "dtype", "options"),
    [
        ("xla", (37,), 700, "float32", {"temperature": 0.5, "logit_cap": 5.0, "words": 300}),
        ("xla", (3, 5), 512, "bfloat16", {"temperature": 1.5}),
        ("xla", (9,), 300, "float32", {"exact_kl": False}),
        ("auto", (9,), 64, "float32", {}),
        ("reference", (3, 5), 70, "float32", {"temperature": 0.5, "logit_cap": 5.0, "words": 60}),
        slow("xla", (1,), 1, "float32", {}),
        slow("pallas", (1,), 1, "float32", {}),
        slow("xla", (9,), 700, "float32", {"temperature": 0.05}),
    ],
)
@pytest.mark.parametrize("kept", [0, 1])
def test_matches_float64(implementation, tokens, vocabulary, dtype, options, kept):
    arrays, weights = example(tokens, vocabulary, dtype=dtype, words=options.get("words"))
    run = differentiated(implementation=implementation, blocks=replace(SMALL, kept=kept), **options)
    assert_matches_float64(run(arrays, weights), arrays, weights, **options)


@pytest.mark.parametrize(
    ("dtype", "widths", "models", "options"),
    [
        ("float32", (136, 24), 2, {"temperature": 0.7, "logit_cap": 5.0, "words": 290}),
        slow("bfloat16", (128, 300), 2, {}),
        slow("float32", (256, 8), 1, {"words": 100}),
    ],
)
def test_kernels_match_float64_in_the_strict_interpreter(dtype, widths, models, options, capsys):
    arrays, weights = example((130,), 300, *widths, dtype, options.get("words"))
    arrays = arrays[: 1 + 2 * models]
    run = differentiated(implementation="pallas", blocks=SMALL, **options)
    with pltpu.force_tpu_interpret_mode(STRICT_INTERPRETER):
        traced = run.trace(arrays, weights)
        calls = find_equations(traced.jaxpr, "pallas_call")
        assert {call.params["interpret"] for call in calls} == {STRICT_INTERPRETER}
        found = jax.device_get(run(arrays, weights))
    assert "RACE" not in capsys.readouterr().out
    assert_matches_float64(found, arrays, weights, **options)


@pytest.mark.parametrize(
    ("layout", "implementation", "tokens", "vocabulary"),
    [
        ("fsdp=2,sequence=2,tensor=2", "auto", (4, 6), 600),
        slow("fsdp=2,sequence=2,tensor=2", "pallas", (4, 6), 600),
        slow("data=2,tensor=4", "pallas", (4, 6), 600),  # the last shard is all padding
        slow("data=2,tensor=4", "xla", (4, 6), 600),
        slow("data=2,fsdp=4", "xla", (8, 3), 600),
        slow("sequence=8", "pallas", (1, 16), 600),
        slow("data=2,sequence=2,tensor=2", "xla", (3, 5), 601),  # nothing divides
        slow("fsdp=4,tensor=2", "xla", (8,), 600),
        slow("fsdp=4,tensor=2", "auto", (4, 6), 64),
    ],
)
def test_a_mesh_changes_nothing(layout, implementation, tokens, vocabulary):
    options = {"temperature": 0.7, "logit_cap": 5.0, "words": vocabulary * 2 // 3}
    arrays, weights = example(tokens, vocabulary, words=options["words"])
    with jax.set_mesh(parse_layout(layout, 8).mesh()):
        run = differentiated(implementation=implementation, blocks=SMALL, **options)
        found = jax.device_get(run(arrays, weights))
    assert_matches_float64(found, arrays, weights, **options)


@pytest.mark.slow
def test_bfloat16_gradients_add_up_across_a_mesh():
    arrays, weights = example((4, 6), 600, dtype="bfloat16")
    with jax.set_mesh(parse_layout("fsdp=4,tensor=2", 8).mesh()):
        found = jax.device_get(differentiated(blocks=SMALL)(arrays, weights))
    assert_matches_float64(found, arrays, weights)


def test_vocabulary_shards_exchange_neither_logits_nor_the_head():
    arrays, weights = example((2, 5), 8 * 77)
    mesh = parse_layout("tensor=8", 8).mesh()
    split = NamedSharding(mesh, partition("vocab", None))
    placed = [jax.device_put(a, split) if len(a) == 8 * 77 else a for a in arrays]
    with jax.set_mesh(mesh):
        compiled = differentiated(argnums=(0,)).lower(placed, weights).compile()
    shapes = re.findall(r"= (.*) (?:all-\w+|collective-permute)\(", compiled.as_text())
    assert shapes
    assert not re.search(r"[\[,](77|616)[,\]]", " ".join(shapes))


@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_a_target_that_is_no_word_is_impossible_and_teaches_nothing(implementation):
    (hidden, head, *_), _ = example((3,), 600)

    def logprob(hidden):
        targets = jnp.array([-100, 8, 600])
        return token_stats(hidden, head, targets, words=8, implementation=implementation).logprob

    values, pull_back = jax.vjp(logprob, hidden)
    np.testing.assert_array_equal(values, np.float32(-1e20))
    assert not pull_back(jnp.ones(3))[0].any()


def test_the_reference_is_a_constant_and_no_distance_from_itself():
    (hidden, head, targets, *_), weights = example((9,), 700)
    run = differentiated(argnums=(3, 4), blocks=SMALL)
    logprob, _, ref_logprob, kl, *gradients = run((hidden, head, targets, hidden, head), weights)
    np.testing.assert_array_equal(logprob, ref_logprob)
    assert not any(array.any() for array in (kl, *gradients))


def test_no_tokens_give_no_results():
    (hidden, head, targets, *_), _ = example((1,), 10)
    assert token_logprobs(hidden[:0], head, targets[:0], implementation="pallas").shape == (0,)


def test_unused_gradients_cost_no_matrix_products():
    def products(keep=slice(None), blocks=SMALL, **options):
        run = differentiated(blocks=blocks, **options)
        lowered = jax.jit(lambda *inputs: run(*inputs)[keep]).lower(*abstract((8,), 4096, 16))
        return lowered.as_text().count("stablehlo.dot_general")

    def kl_is_only_logged(*arrays, **options):
        stats = token_stats(*arrays, **options)
        return stats._replace(kl=jax.lax.stop_gradient(stats.kl))

    assert products() == 6  # two models forward, the same again, and two gradients
    assert products(exact_kl=False) == 5
    assert products(exact_kl=False, blocks=Blocks()) == 4  # small logits are kept
    assert products(stats=kl_is_only_logged) == 5
    assert products(argnums=(0,)) == 5  # a frozen head


def test_scratch_memory_is_a_small_part_of_the_logits():
    def scratch(implementation):
        lowered = differentiated(implementation=implementation).lower(*shapes)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    shapes = abstract((8192,), 151_936, 1024)
    assert scratch("xla") < min(scratch("reference"), 8192 * 151_936 * 4) / 10


def lower_for_tpu(kind, shapes, sizes=(1, 1, 1, 1), **options):
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind, sizes)):
        run = differentiated(temperature=0.7, logit_cap=30.0, **options)
        return jax.export.export(run, platforms=["tpu"])(*shapes).mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("kind", TPU_INFO)
@pytest.mark.parametrize(
    "shape",
    [
        ((8192,), 262_144, 8192, "bfloat16"),
        ((1000,), 50_257, 8192, "float32"),
        ((1001,), 151_936, 576, "bfloat16"),
        ((1,), 61, 96, "float32"),
    ],
)
def test_kernels_lower_for_each_tpu_generation(kind, shape):
    module = lower_for_tpu(kind, abstract(*shape), implementation="pallas")
    assert module.count("@tpu_custom_call") >= 2


def test_auto_lowers_to_the_kernels_on_a_pod_and_to_xla_on_a_cpu():
    shapes = abstract((64, 2048), 151_936, 4096, "bfloat16")
    assert lower_for_tpu("TPU v6 lite", shapes, (2, 16, 2, 4)).count("@tpu_custom_call") >= 2
    assert "@tpu_custom_call" in lower_for_tpu("TPU v4", abstract((8,), 64, 16))
    assert "tpu_custom_call" not in differentiated().lower(*shapes).as_text()


@pytest.mark.parametrize("kind", TPU_INFO)
@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32")])
def test_kernels_fit_each_tpu_generation(kind, dtype):
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind)):
        blocks = configured_blocks()
        shapes = abstract((8192,), 262_144, 8192, dtype)
        traced = differentiated(implementation="pallas").trace(*shapes)
    calls = list(find_equations(traced.jaxpr, "pallas_call"))
    assert calls
    for call in calls:
        assert assert_kernel_fits(call, kind) <= estimate_vmem_bytes(blocks)
        assert call.params["jaxpr"].invars[-1].aval.shape == (blocks.words, blocks.tokens)


@pytest.mark.parametrize("kind", TPU_INFO)
def test_default_blocks_are_compute_bound_on_each_tpu_generation(kind):
    with jax.sharding.use_abstract_mesh(build_tpu_mesh(kind)):
        blocks = configured_blocks()
    flop_count = 2 * blocks.tokens * blocks.words * blocks.width
    byte_count = 2 * (blocks.tokens + blocks.words) * blocks.width
    chip = TPU_INFO[kind]
    assert flop_count / chip.bf16_ops_per_second > byte_count / chip.mem_bw_bytes_per_second


def test_environment_overrides_only_the_named_tpu_sizes(monkeypatch):
    monkeypatch.setenv("REASONJAX_BLOCKS", "tokens=256")
    with jax.sharding.use_abstract_mesh(build_tpu_mesh("TPU v6 lite")):
        assert configured_blocks() == Blocks(chunk=4096, tokens=256, words=2048)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"implementation": "palas"}, "Did you mean 'pallas'"),
        ({"temperature": 0.0}, "temperature is 0.0"),
        ({"logit_cap": float("nan")}, "logit_cap is nan"),
        ({"words": 11}, "words is 11"),
        ({"targets": np.zeros(3)}, "must be integers"),
        ({"head": np.zeros((4, 10))}, "do not fit"),
        ({"ref_head": np.zeros((10, 4))}, "both ref_hidden and ref_head"),
        ({"ref_hidden": np.zeros((3, 4)), "ref_head": np.zeros((9, 4))}, "do not fit"),
    ],
)
def test_mistakes_are_refused(change, message):
    arguments = {"hidden": np.zeros((3, 4)), "head": np.zeros((10, 4)), "targets": np.arange(3)}
    with pytest.raises(UserError, match=message):
        token_stats(**arguments | change)


def test_the_environment_sets_block_sizes(monkeypatch):
    monkeypatch.setenv("REASONJAX_BLOCKS", str(SMALL))
    assert configured_blocks() == SMALL
    monkeypatch.setenv("REASONJAX_BLOCKS", "chunk=384")
    assert "tensor<384x8xf32>" in differentiated().lower(*abstract((8,), 4096, 16)).as_text()
    for text in "chunk=100", "chunk=0", "chunk", "chunks=128", "chunk=-128":
        monkeypatch.setenv("REASONJAX_BLOCKS", text)
        with pytest.raises(UserError, match="chunk"):
            configured_blocks()
