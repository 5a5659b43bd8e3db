import dataclasses

import jax
import numpy as np
import pytest
from etils import epath

from reasonjax.checkpoint import Checkpoints
from reasonjax.hub.export import export
from reasonjax.model import add_lora, describe_model, load_model, rollout_params
from reasonjax.run_folder import manifest
from tests import tiny


def save_run(model, directory):
    manifest.write(directory, "sft", {}, "")
    describe_model(model, directory)
    checkpoints = Checkpoints(directory / "checkpoints")
    checkpoints.save(1, {"weights": model.params.weights} | model.params.trainable, {})
    checkpoints.close()


@pytest.mark.parametrize("source", ["hugging-face", "run", "lora-run"])
def test_a_frozen_model_loads_matrices_in_the_compute_type(source, tmp_path):
    model = tiny.model()
    expected = jax.tree.map(np.array, model.params.weights)
    if source == "lora-run":
        model = add_lora(model, 2, 4.0, jax.random.key(0))
        lora = jax.tree.map(lambda array: array + 0.25, model.params.lora)
        model = dataclasses.replace(model, params=model.params.replace(lora=lora))
        for name, pair in jax.tree.map(np.array, lora).items():
            expected["layers"][name] += 2 * pair["b"] @ pair["a"]
    if source == "hugging-face":
        export(model.params, model.tokenizer, tmp_path)
    else:
        save_run(model, epath.Path(tmp_path))

    loaded = load_model(str(tmp_path), layout="data=8", dtype="bfloat16", trainable=False)

    for path, array in jax.tree.leaves_with_path(loaded.params.weights):
        assert array.dtype == ("float32" if "norm" in path[-1].key else "bfloat16")
    actual = jax.tree.map(lambda array: np.asarray(array, np.float32), loaded.params.weights)
    tiny.assert_trees_close(actual, expected, 2**-8)
    assert rollout_params(loaded).weights is loaded.params.weights
