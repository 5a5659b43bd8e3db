"""Long-tailed response lengths, as reasoning models produce them."""

import functools
import statistics

import numpy as np

from reasonjax.bench.workload import Workload

_LOG_DEVIATION = 1.0
_BISECTION_STEPS = 50
_MAX_QUANTILES = 4096


def sample_lengths(count: int, mean: int, limit: int) -> np.ndarray:
    """Return `count` quantiles of a lognormal distribution, clipped to `limit`, in seeded order.

    They are scaled so that their mean after clipping is `mean`, apart from rounding.
    """
    if mean == limit:
        return np.full(count, limit)
    normal = statistics.NormalDist(sigma=_LOG_DEVIATION)
    quantiles = np.exp([normal.inv_cdf((index + 0.5) / count) for index in range(count)])
    low, high = 0.0, limit / quantiles[0]
    for _ in range(_BISECTION_STEPS):
        scale = (low + high) / 2
        lengths = np.clip(scale * quantiles, 1, limit)
        low, high = (scale, high) if lengths.mean() < mean else (low, scale)
    return np.random.default_rng(0).permutation(lengths.round().astype(int))


@functools.lru_cache(maxsize=256)
def get_step_lengths(work: Workload) -> np.ndarray:
    """Return the lengths of a step's responses or, of a large step, a representative part."""
    return sample_lengths(min(work.samples, _MAX_QUANTILES), work.mean_length, work.max_tokens)


@functools.lru_cache(maxsize=256)
def get_response_lengths(work: Workload, count: int) -> np.ndarray:
    """Return the lengths of `count` of a step's responses, among them its longest."""
    lengths = sample_lengths(count, work.mean_length, work.max_tokens)
    lengths[lengths.argmax()] = get_step_lengths(work).max()
    return lengths
