import dataclasses
import json
import math
import re

import jax
import numpy as np
import optax
import pytest

from reasonjax import forward, step_shapes
from reasonjax.batch import Example, pack
from reasonjax.loop.likelihood import likelihood_loss
from reasonjax.loop.method import Experience, Method
from reasonjax.loop.settings import RunSettings
from reasonjax.loop.steps import learn
from reasonjax.methods.grpo.loss import GrpoLoss
from reasonjax.model import add_lora
from reasonjax.nn.params import Compute, count, declare
from reasonjax.nn.transformer import logits
from reasonjax.sampler import Sampling, generate
from reasonjax.sharding.layout import Layout
from reasonjax.step_shapes import StepLimits
from reasonjax.update import (
    Optimiser,
    accumulate,
    add_gradients,
    create_accumulator,
    initial_state,
    place_batch,
    update,
)
from tests import tiny

DEFAULT = Optimiser()


def batches(weight=1.0, size=3, rows=1):
    example = Example.continuation([1, 5, 6], [7] * size + [2], weight=weight)
    return pack([example], row_length=128, rows=rows)


def step(model, state, rate, optimiser=DEFAULT, **options):
    return update(state, batches(**options), likelihood_loss, optimiser, rate, model.mesh)


def start(model, with_reference=False):
    return initial_state(model.params, model.mesh, with_reference=with_reference)


def copied(tree):
    return jax.tree.map(np.array, tree)


def test_steps_equal_clipped_adamw():
    model = tiny.model()
    state, weights = start(model), copied(model.params.weights)
    decayed = jax.tree.map_with_path(lambda path, _: "norm" not in path[-1].key, weights)
    adamw = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(1e-3, weight_decay=0.5, mask=decayed)
    )
    moments = adamw.init(weights)
    for _ in range(3):
        grads = accumulate(state.params, None, batches(), likelihood_loss, model.mesh).gradients
        changes, moments = jax.jit(adamw.update)(grads["weights"], moments, weights)
        weights = jax.tree.map(np.add, weights, copied(changes))
        state, metrics = step(model, state, 1e-3, Optimiser(weight_decay=0.5))
        assert metrics["gradient_norm"] > 1
    tiny.assert_trees_close(state.params.weights, weights, 1e-6)


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_non_finite_step_changes_nothing(weight):
    model = tiny.model()
    state, _ = step(model, start(model), 1e-3)
    before = copied(state)
    state, metrics = step(model, state, 1e-3, weight=weight)
    assert metrics["skipped"] == 1
    tiny.assert_trees_close(state, before, 0)


def test_a_tiny_rate_moves_nearly_every_weight_under_bfloat16():
    model = tiny.model(compute=Compute("bfloat16"))
    before = copied(model.params.weights)
    state, _ = step(model, start(model), 1e-6)
    assert np.mean(state.params.weights["layers"]["up"] != before["layers"]["up"]) > 0.99


def test_the_reference_outlives_updates():
    model = tiny.model()
    before = copied(model.params.weights)
    state, _ = step(model, start(model, with_reference=True), 1e-2)
    tiny.assert_trees_close(state.reference.weights, before, 0)


def test_lora_trains_only_the_adapter_and_shares_the_weights_with_the_reference():
    model = add_lora(tiny.model(), 2, 4.0, jax.random.key(0))
    state, _ = step(model, start(model, with_reference=True), 1e-2)
    assert state.params.weights is state.reference.weights is model.params.weights
    assert np.any(state.params.lora["down"]["b"])
    assert state.reference.lora is None


def test_steps_of_varied_lengths_compile_once(caplog):
    model = tiny.model(layout=Layout(fsdp=4, tensor=2))
    state = start(model)
    with jax.log_compiles():
        for size in range(1, 100, 10):
            state, _ = step(model, state, 1e-3 * size, size=size, rows=4)
    assert tiny.compilations(caplog.text) == {
        "create_accumulator": 1,
        "add_gradients": 1,
        "apply": 1,
    }


def test_an_overfitted_model_stops_by_itself():
    model = tiny.model()
    state = start(model)
    for _ in range(60):
        state, _ = step(model, state, 1e-2)
    model = dataclasses.replace(model, params=state.params)
    [[completion]] = generate(model, [[1, 5, 6]], Sampling(16, 0), key=jax.random.key(0))
    assert (completion.tokens.tolist(), completion.stop_reason) == ([7, 7, 7, 2], "end")


def build_groups(random, prompt_lengths, response_lengths):
    values = {"weight": 0.01, "advantage": 1.0, "sampled_logprob": -3.0}
    prompts = [random.integers(20, size=length) for length in prompt_lengths]
    return [
        Example.continuation(prompt, random.integers(20, size=length), **values)
        for prompt in prompts
        for length in response_lengths
    ]


@pytest.fixture
def log_compiles_in_all_threads():
    jax.config.update("jax_log_compiles", True)
    yield
    jax.config.update("jax_log_compiles", False)


@pytest.mark.usefixtures("log_compiles_in_all_threads")
def test_fixed_shapes_all_compile_in_the_first_step(caplog, monkeypatch):
    monkeypatch.setattr(step_shapes, "_MIN_WORK_TO_HALVE", 0)
    model = tiny.model(compute=Compute(kernels="reference"), layers=1)
    model = dataclasses.replace(model, row_length=256, step_limits=StepLimits(4, 2, 200, 20, 56))
    state, random = start(model, with_reference=True), np.random.default_rng(0)
    method, settings = Method(None, GrpoLoss()), RunSettings(learning_rate=1e-3)
    steps = [([9], [4, 3]), ([9, 30, 12, 20], [90, 5]), ([56, 3], [200, 200]), ([5], [1])]
    shapes, compilations = set(), []
    for prompt_lengths, response_lengths in steps:
        examples = build_groups(random, prompt_lengths, response_lengths)
        shapes |= {batch.rows.tokens.shape for batch in model.pack(examples)}
        caplog.clear()
        states = forward.start_states(dataclasses.replace(model, params=state.reference), examples)
        experience = Experience([examples], reference_states=states)
        state, metrics = learn(model, state, method, experience, settings, 0)
        compilations.append(tiny.compilations(caplog.text))
        assert metrics["tokens"] == len(prompt_lengths) * sum(response_lengths)
    assert shapes == {(1, 128), (1, 256)}
    assert compilations[0]["add_gradients"] == compilations[0]["_read"] == 2
    assert not any(compilations[1:])


def compile_add_gradients(model, batch):
    with jax.set_mesh(model.mesh):
        arguments = create_accumulator(model.params), model.params, None
        placed = place_batch(batch, model.mesh)
        return add_gradients.lower(*arguments, placed, loss=likelihood_loss).compile()


def test_accumulation_holds_no_second_copy_of_the_gradients():
    model = tiny.model(compute=Compute(remat=True), layers=16, width=128, mlp_width=256)
    [batch] = pack([Example.continuation([1], [2], weight=1.0)], row_length=8, rows=1, unit=8)
    memory = compile_add_gradients(model, batch).memory_analysis()
    gradient_bytes = 4 * count(declare(model.params.spec))
    assert memory.alias_size_in_bytes == gradient_bytes
    assert memory.temp_size_in_bytes < gradient_bytes / 3


def get_replica_groups(instruction):
    """The device groups of a collective, from HLO's explicit, iota or mesh-axes notation."""
    text = instruction.partition("replica_groups=")[2]
    if match := re.match(r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        shape, sizes, order = (part and json.loads(f"[{part}]") for part in match.groups())
        return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).reshape(shape)
    if match := re.match(r"mesh\[(.*?)\] \{(.*?)\}", text):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", match[1])}
        axes = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", match[2])]
        devices = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
        devices = np.moveaxis(devices, axes, range(-len(axes), 0))
        return devices.reshape(-1, math.prod(devices.shape[-len(axes) :]))
    return np.array(json.loads(text[: text.index("}}") + 2].replace("{", "[").replace("}", "]")))


@pytest.mark.parametrize("layout", [Layout(data=2), Layout(data=2, fsdp=2, tensor=2)], ids=str)
def test_a_micro_batch_sends_only_scalars_across_the_data_axis(layout):
    model = tiny.model(layout=layout)
    examples = build_groups(np.random.default_rng(0), [5, 9, 7], [100, 60, 70])
    micro_batches = pack(examples, row_length=128, rows=4)
    hlo = compile_add_gradients(model, micro_batches[0]).as_text()
    result_types = []
    for match in re.finditer(r"= (.*) (all-reduce|all-gather|reduce-scatter|all-to-all)\(.*", hlo):
        replicas = get_replica_groups(match[0]) // (layout.devices // layout.data)
        if np.ptp(replicas, axis=1).any():
            result_types += re.findall(r"\[(.*?)\]", match[1])
    assert set(result_types) == {""}

    def compute_loss(weights, tokens, mask):
        logprobs = jax.nn.log_softmax(logits(unsharded.replace(weights=weights), tokens[:, :-1]))
        targets = jax.numpy.take_along_axis(logprobs, tokens[:, 1:, None], axis=2)[..., 0]
        return -0.01 * targets.sum(where=mask)

    unsharded = tiny.model(compute=Compute(kernels="reference")).params
    tokens, mask = np.zeros((len(examples), 129), int), np.zeros((len(examples), 128), bool)
    for index, example in enumerate(examples):
        tokens[index, : len(example.tokens) + 1] = [*example.tokens, example.values["target"][-1]]
        mask[index, example.parent] = True
    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(unsharded.weights, tokens, mask)
    sums = accumulate(model.params, None, micro_batches, likelihood_loss, model.mesh)
    assert len(micro_batches) > 1
    tiny.assert_trees_close((sums.measures["loss"], sums.gradients), (loss, gradients))
