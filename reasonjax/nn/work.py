"""The arithmetic that a command needs, told to whoever listens: `reasonjax bench features` does."""

import jax

from reasonjax.nn.params import MATRICES, count, declare
from reasonjax.nn.spec import ModelSpec

EVENT = "/reasonjax/flops"


def record_work(spec: ModelSpec, tokens: int, predicted: int, passes: int = 1) -> None:
    """Two operations for each number of a matrix. Padding and attention are not counted."""
    layers = declare(spec)["layers"]
    each = count([layers[name] for name in MATRICES])
    products = int(tokens) * each + int(predicted) * spec.vocab_size * spec.width
    jax.monitoring.record_scalar(EVENT, 2 * passes * products)
