"""Small models and runs that tests share."""

import dataclasses
import functools
import json
import re
from collections import Counter

import jax
import numpy as np

from reasonjax.model import Model, load_model
from reasonjax.nn import params as weights
from reasonjax.nn.params import Compute, Params
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.layout import Layout
from reasonjax.text.tokenizer import train_tokenizer

SPEC = ModelSpec(
    vocab_size=32, width=32, layers=2, heads=4, kv_heads=2, head_dim=8, mlp_width=48, context=2048
)
ONE_DEVICE = Layout()
PLAIN = Compute()


@functools.cache
def tokenizer():
    return train_tokenizer(["0123456789+=\n# ab"], 20)


@functools.cache
def _weights(spec, seed):
    random = np.random.default_rng(seed)

    def draw(weight):
        noise = random.standard_normal(weight.shape, np.float32)
        return weight.mean + max(weight.deviation, 0.05) * noise

    return jax.tree.map(draw, weights.declare(spec))


def model(seed=0, layout=ONE_DEVICE, rollout=None, compute=PLAIN, **changes):
    """Random weights, the same on every layout. The vocabulary has padding rows."""
    spec, mesh = dataclasses.replace(SPEC, **changes), layout.mesh()
    copy = jax.tree.map(np.copy, _weights(spec, seed))
    placed = jax.device_put(copy, weights.shardings(weights.declare(spec), mesh))
    params = Params(spec, tokenizer().words, placed, compute=compute)
    return Model("test", params, tokenizer(), mesh, (rollout or layout).mesh())


def assert_trees_close(a, b, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(np.asarray(x), np.asarray(y), atol=tolerance, rtol=tolerance)


def write_card(folder, words=64):
    """A from-scratch card that is quicker to compile than `tiny`. With 512 words it spells all."""
    card = folder / f"micro-{words}.toml"
    card.write_text(
        f"[spec]\nvocab_size = {words}\nwidth = 32\nlayers = 1\nheads = 2\nkv_heads = 2\n"
        f"head_dim = 16\nmlp_width = 64\ncontext = {2 * words}\n"
    )
    return str(card)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _untimed_metrics(run):
    lines = read_lines(run / "metrics.jsonl")
    ignored = re.compile("second|compile_count|slot_utilization")
    return [{name: line[name] for name in line if not ignored.search(name)} for line in lines]


def compilations(log):
    """How often each function was compiled, from the log of `jax.log_compiles`."""
    return Counter(re.findall(r"Finished XLA compilation of jit\((\w+)\)", log))


def assert_same_run(a, b, tolerance=0):
    """Equal samples, metrics and weights; bit for bit, unless there is a tolerance."""
    assert read_lines(a / "samples.jsonl") == read_lines(b / "samples.jsonl")
    assert_trees_close(_untimed_metrics(a), _untimed_metrics(b), tolerance)
    assert_trees_close(*(load_model(str(run)).params.weights for run in (a, b)), tolerance)


def on_one_device(model):
    """Simulated devices would only repeat the work."""
    mesh = ONE_DEVICE.mesh()
    params = jax.device_put(model.params, jax.NamedSharding(mesh, jax.P()))
    return dataclasses.replace(model, params=params, mesh=mesh, rollout_mesh=mesh)
