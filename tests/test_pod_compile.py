"""The real rollout and update, compiled for 256 simulated devices from shapes alone.

A process fixes its device count when it starts, and the partitioner warns on standard error,
so each case runs this file as a script.
"""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from reasonjax import update
from reasonjax.batch import Batch, Rows
from reasonjax.bench.hardware import parse_pod
from reasonjax.bench.plan import plan
from reasonjax.bench.workload import Workload
from reasonjax.hub.cards import read_card
from reasonjax.methods.grpo import GrpoLoss
from reasonjax.nn import params as weights
from reasonjax.sampler import inputs, programs
from reasonjax.sampler.config import choose_engine_config, get_token_bytes
from reasonjax.sharding.axes import partition, shards
from reasonjax.sharding.layout import Layout, parse_layout

pytestmark = pytest.mark.slow

DEVICES = 256
WARNING = "Involuntary full rematerialization"
CASES = {
    "8b": ("qwen3-8b", "data=2,fsdp=16,sequence=2,tensor=4", "data=16,fsdp=4,tensor=4"),
    "70b": ("llama3.1-70b", "fsdp=256", "data=32,tensor=8"),
}
# No weight has a dimension of these sizes, or of their shares, so shapes can be told apart.
LENGTH, SLOTS, PAGES = 2560, 1792, 321
COMPILED_LAYERS = 2


def array(mesh, shape, dtype, *axes):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, partition(*axes)))


def shapes_in(text):
    return {tuple(map(int, dims.split(","))) for dims in re.findall(r"\w\[(\d[\d,]*)\]", text)}


def find_tpu_kernels(function, *arguments, **static):
    """Lower for v6e chips, whose generation decides the kernels' blocks."""
    mesh = jax.sharding.get_abstract_mesh()
    device = AbstractDevice("TPU v6 lite", 1, "tpu")
    mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)

    def move(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        sharding = NamedSharding(mesh, leaf.sharding.spec)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
        traced = function.trace(*jax.tree.map(move, arguments), **static)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    return re.findall(r'kernel_name = "(\w+)"', text)


def compile_program(facts, function, *arguments, **static):
    """Record what the compiler makes of `function`, and return its abstract results."""
    compiled = function.lower(*arguments, **static).compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    gathers = re.findall(r"= (.*) all-gather\(", text)
    facts[function.__name__] = {
        "argument_bytes": memory.argument_size_in_bytes,
        "donated_bytes": memory.alias_size_in_bytes,
        "shapes": list(shapes_in(text)),
        "gathered": list(shapes_in(" ".join(gathers))),
        "kernels": find_tpu_kernels(function, *arguments, **static),
    }
    return compiled.out_info


def compile_update(facts, params, mesh):
    def terms(length, dtype=jnp.int32):
        return array(mesh, (shards("rows"), length), dtype, "rows", "length")

    values = {
        name: terms(SLOTS, jnp.float32) for name in ("weight", "advantage", "sampled_logprob")
    }
    batch = Batch(Rows(*[terms(LENGTH)] * 3), terms(SLOTS), values | {"target": terms(SLOTS)})
    reference = compile_program(facts, weights.frozen_copy, params)
    moments = compile_program(facts, update._zero_moments, params)
    accumulator = compile_program(facts, update.create_accumulator, params)
    accumulator, measures = compile_program(
        facts, update.add_gradients, accumulator, params, reference, batch, loss=GrpoLoss()
    )
    gradients = compile_program(facts, jax.jit(update.reduce_gradients), accumulator, params)
    sums = update.Sums(gradients, measures)
    compile_program(facts, update.apply, params, moments, sums, 1e-6, optimiser=update.Optimiser())
    return reference


def compile_rollout(facts, params, mesh):
    """Lower all layers for a TPU. They are unrolled copies, so the CPU compiles only two."""
    spec, config = params.spec, choose_engine_config(params.spec, "tpu")

    def for_replicas(tree):
        return jax.tree.map(
            lambda leaf: array(mesh, (shards("rows"), *leaf.shape), leaf.dtype, "rows"), tree
        )

    params = compile_program(facts, weights.lay_out_afresh, params)
    declared = weights.declare(spec)["layers"]
    layer = {
        name: array(mesh, stack.shape[1:], stack.dtype, *declared[name].axes[1:])
        for name, stack in params.weights["layers"].items()
    }
    shape = {"page_count": PAGES, "page_size": config.page_size}
    pages = compile_program(facts, programs.resize_layer_pages, params, None, **shape)

    def compile_layers(program, *arguments, **static):
        shallow, deep = (
            (params.replace(weights=params.weights | {"layers": [layer] * count}), [pages] * count)
            for count in (COMPILED_LAYERS, spec.layers)
        )
        compile_program(facts, program, *shallow, *arguments, **static)
        facts[program.__name__]["kernels"] = find_tpu_kernels(program, *deep, *arguments, **static)

    chunk = inputs.build_prefill_batch([], config.prefill_chunk_sizes[-1], PAGES, config)
    compile_layers(programs.fused_prefill, for_replicas(chunk))
    batch = for_replicas(inputs.build_decode_batch([], config.slot_count, PAGES, config))
    stop_table, limits = array(mesh, (128, params.words), jnp.uint8), programs.DecodeLimits(8, 1)
    compile_layers(
        programs.fused_decode, batch, stop_table, limits, step_capacity=config.steps_per_dispatch
    )
    copies = for_replicas(inputs.build_copy_batch([], config.copies_per_dispatch))
    compile_program(facts, programs.copy_pool_pages, [pages] * COMPILED_LAYERS, copies)
    layer_bytes = (
        PAGES * config.page_size * get_token_bytes(spec, 2, shards("heads")) // spec.layers
    )
    facts["pool_bytes"] = COMPILED_LAYERS * layer_bytes


def compile_case(model, layout, rollout_layout):
    spec, facts = read_card(model).spec, {}
    compute = weights.Compute("bfloat16", remat=True)
    mesh, rollout_mesh = (parse_layout(text, DEVICES).mesh() for text in (layout, rollout_layout))
    tree = weights.abstract(weights.declare(spec), mesh)
    params = weights.Params(spec, spec.vocab_size, tree, compute=compute)
    # The model takes a few shortcuts on a CPU, which a pod would not.
    with mock.patch("jax.default_backend", return_value="tpu"):
        with jax.set_mesh(mesh):
            copy = compile_update(facts, params, mesh)
        with jax.set_mesh(rollout_mesh):
            compile_rollout(facts, copy, rollout_mesh)
    return facts


def provoke_warning():
    mesh = Layout(data=2, fsdp=2, tensor=2).mesh()
    given = NamedSharding(mesh, jax.P(("data", "fsdp", "tensor")))
    move = jax.jit(jnp.sin, out_shardings=NamedSharding(mesh, jax.P(None, None, "fsdp")))
    move.lower(jax.ShapeDtypeStruct((64, 64, 64), jnp.float32, sharding=given)).compile()


def run_script(*arguments):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(DEVICES),
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # a cached program would repeat no warning
        "TF_CPP_MIN_LOG_LEVEL": "0",
    }
    command = [sys.executable, __file__, *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture(scope="module", params=CASES)
def case(request):
    model, layout, rollout_layout = CASES[request.param]
    facts, log = run_script(model, layout, rollout_layout)
    spec = read_card(model).spec
    layouts = {"layout": layout, "rollout_layout": rollout_layout}
    parsed = {name: parse_layout(text, DEVICES) for name, text in layouts.items()}
    return facts | parsed | {"log": log, "spec": spec}


def logits_among(shapes, spec, layout):
    """The shapes that cross the vocabulary, or a shard of it, with anything but the width."""
    vocabulary = {spec.vocab_size, spec.vocab_size // layout.tensor}
    innocent = vocabulary | {1, spec.width, spec.width // (layout.fsdp * layout.sequence)}
    return [shape for shape in shapes if vocabulary & set(shape) and set(shape) - innocent]


def test_the_warning_shows_when_it_is_provoked():
    assert WARNING in run_script()[1]


def test_nothing_is_rematerialised_against_our_will(case):
    assert WARNING not in case["log"]


def test_training_never_forms_logits(case):
    assert not logits_among(case["add_gradients"]["shapes"], case["spec"], case["layout"])
    # Sampling does form them, which shows that they can be seen.
    assert logits_among(case["decode"]["shapes"], case["spec"], case["rollout_layout"])


@pytest.mark.parametrize("program", ["prefill", "decode", "copy_pool_pages"])
def test_the_engine_updates_its_pool_in_place_and_never_gathers_it(case, program):
    assert case[program]["donated_bytes"] == case["pool_bytes"]
    assert not [shape for shape in case[program]["gathered"] if PAGES in shape]


def test_resharding_gathers_one_layer_at_a_time(case):
    spec, shapes = case["spec"], case["lay_out_afresh"]["shapes"]
    assert [spec.layers, spec.mlp_width, spec.width] not in shapes
    assert any(shape[-2:] == [spec.mlp_width, spec.width] for shape in shapes)


def test_the_tpu_programs_hold_the_pallas_kernels(case):
    assert set(case["prefill"]["kernels"]) == set(case["decode"]["kernels"]) == {"paged_attention"}
    training = set(case["add_gradients"]["kernels"])
    attention = {name for name in training if "attention" in name}
    assert attention and attention < training  # the log-probability kernels as well


def test_the_plan_counts_the_same_bytes_as_the_compiler(case):
    estimates = plan(case["spec"], parse_pod("v6e-256"), Workload())
    planned = next(one.bytes_by_kind for one in estimates if one.layout == case["layout"])
    weights_bytes = case["frozen_copy"]["argument_bytes"]
    # `apply` takes over the weights and both moments.
    optimiser_bytes = case["apply"]["donated_bytes"] - weights_bytes
    gradients = case["add_gradients"]  # which takes over the accumulator
    reference_bytes = gradients["argument_bytes"] - gradients["donated_bytes"] - weights_bytes
    assert planned["weights"] == pytest.approx(weights_bytes, rel=0.01)
    assert planned["optimiser"] == pytest.approx(optimiser_bytes, rel=0.01)
    assert planned["reference"] == pytest.approx(reference_bytes, rel=0.01)


if __name__ == "__main__":
    print(json.dumps(compile_case(*sys.argv[1:]) if sys.argv[1:] else provoke_warning()))
