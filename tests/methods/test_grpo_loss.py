"""The fused, packed and sharded loss against plain logits of one sequence at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reasonjax.batch import Example, pack
from reasonjax.methods.grpo import GrpoLoss
from reasonjax.nn.params import Compute, frozen_copy
from reasonjax.nn.transformer import logits
from reasonjax.sampler import Sampling, generate
from reasonjax.sharding.layout import Layout, all_layouts
from reasonjax.update import accumulate
from tests import tiny

RANDOM = np.random.default_rng(0)
PROMPTS = [[1, 5, 6, 7, 8]] * 4 + [[1, 5, 9]] * 4
RESPONSES = [RANDOM.integers(2, 6, size).tolist() for size in (1, 19, 3, 7, 2, 2, 12, 25)]
ADVANTAGES, WEIGHTS = RANDOM.standard_normal(8), RANDOM.uniform(0.01, 0.1, 8)
SAMPLED = [RANDOM.uniform(-4, -2, len(response)) for response in RESPONSES]
EXAMPLES = [
    Example.continuation(prompt, response, weight=weight, advantage=gain, sampled_logprob=sampled)
    for prompt, response, weight, gain, sampled in zip(
        PROMPTS, RESPONSES, WEIGHTS, ADVANTAGES, SAMPLED, strict=True
    )
]
LOSS = GrpoLoss(temperature=0.7, beta=0.5)


@functools.cache
def separately(exact_kl=True, kv_heads=2, heads=4):
    """The loss and its gradient, written out."""
    params, reference = (tiny.model(seed, kv_heads=kv_heads, heads=heads).params for seed in (0, 1))
    rows = np.array([[*p, *r, *[0] * 32][:32] for p, r in zip(PROMPTS, RESPONSES, strict=True)])

    def loss(weights):
        p, q = (
            jax.nn.log_softmax(logits(one, rows)[..., : params.words] / 0.7)
            for one in (params.replace(weights=weights), reference)
        )
        total = 0
        for row, response in enumerate(map(np.array, RESPONSES)):
            at = np.arange(len(response)) + len(PROMPTS[row]) - 1
            logprob = p[row, at, response]
            old = jax.lax.stop_gradient(logprob)
            rho, u = jnp.exp(logprob - old), jnp.exp(q[row, at, response] - logprob)
            exact = jnp.sum(jnp.exp(p[row, at]) * (p[row, at] - q[row, at]), axis=-1)
            kl = exact if exact_kl else rho * (u - jnp.log(u) - 1)
            gain = rho * ADVANTAGES[row] * jnp.minimum(jnp.exp(old - SAMPLED[row]), 2)
            total += WEIGHTS[row] * jnp.sum(0.5 * kl - gain)
        return total

    return jax.jit(jax.value_and_grad(loss))(params.weights)


def packed(loss=LOSS, examples=EXAMPLES, row_length=128, rows=1, **options):
    model, reference = tiny.model(0, **options), tiny.model(1, **options)
    batches = pack(examples, row_length=row_length, rows=rows, unit=16)
    sums = accumulate(model.params, reference.params, batches, loss, model.mesh)
    return sums.measures["loss"], sums.gradients["weights"]


@pytest.mark.parametrize("row_length", [128, 48, 1])
def test_trees_in_any_number_of_micro_batches_equal_separate_sequences(row_length):
    tiny.assert_trees_close(packed(row_length=row_length), separately())


@pytest.mark.parametrize(
    ("kernels", "exact_kl"),
    [("xla", False), ("pallas", True), ("pallas", False), ("reference", True)],
)
def test_every_kernel_and_estimator_gives_the_written_out_result(kernels, exact_kl):
    loss = GrpoLoss(temperature=0.7, beta=0.5, exact_kl=exact_kl)
    tiny.assert_trees_close(
        packed(loss, compute=Compute(kernels=kernels)), separately(exact_kl), 2e-5
    )


def test_rematerialisation_changes_nothing():
    tiny.assert_trees_close(packed(compute=Compute(remat=True)), separately())


QUICK = [Layout(fsdp=2, sequence=2, tensor=2), Layout(data=4, fsdp=2)]


@pytest.mark.parametrize(
    "layout",
    [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in all_layouts(8)],
    ids=str,
)
def test_every_layout_gives_the_one_device_loss_and_gradients(layout):
    found = packed(layout=layout, rows=layout.data * layout.fsdp, heads=8, kv_heads=8)
    tiny.assert_trees_close(found, separately(heads=8, kv_heads=8), 2e-5)


def test_masked_samples_add_nothing():
    masked = Example.continuation(
        [1, 3], [4] * 9, weight=0.0, advantage=3.0, sampled_logprob=-200.0
    )
    tiny.assert_trees_close(packed(examples=[*EXAMPLES, masked]), separately())
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(packed(examples=[masked])))


@pytest.mark.parametrize(
    ("temperature", "dtype", "gap"),
    [
        (0.5, "float32", 1e-4),
        (1.0, "float32", 1e-4),
        (1.5, "float32", 1e-4),
        (1.0, "bfloat16", 0.1),
    ],
)
def test_fresh_samples_are_on_policy(temperature, dtype, gap):
    model = tiny.model(compute=Compute(dtype))
    sampling = Sampling(16, temperature)
    [group] = generate(model, PROMPTS[:1], sampling, samples=4, key=jax.random.key(0))
    examples = [
        Example.continuation(
            PROMPTS[0], one.tokens, weight=1.0, advantage=1.0, sampled_logprob=one.logprobs
        )
        for one in group
    ]
    batches, loss = pack(examples, row_length=128, rows=1), GrpoLoss(temperature)
    measures = accumulate(
        model.params, frozen_copy(model.params), batches, loss, model.mesh
    ).measures
    assert measures["sampler_gap_max"] < gap
    assert measures["clipped"] == 0
    assert abs(measures["kl"]) < 1e-4
