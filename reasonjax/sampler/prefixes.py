"""An engine that lasts across calls, so that no prefix is computed twice."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from reasonjax.model import Model
from reasonjax.sampler.engine import InferenceEngine, check_positions, get_default_config

SEARCH_MEMORY_SHARE = 0.45  # a search's policy and its verifier each have a cache
_MAX_STATE_BYTES = 2**28


class PrefixCache(InferenceEngine):
    """An engine that keeps pages for as long as its `memory_share` of the free memory allows.

    No result depends on what is cached, apart from rounding.
    """

    def __init__(self, model: Model, memory_share: float = 1.0) -> None:
        config = get_default_config(model)
        self._prefix_states: dict[bytes, np.ndarray] = {}  # by the digest of the prefix
        super().__init__(
            model, dataclasses.replace(config, memory_share=memory_share, retain_prefixes=True)
        )

    def compute_hidden_states(
        self, sequences: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]
    ) -> list[np.ndarray]:
        """As the engine's, but a state that an earlier call returned is not computed again."""
        check_positions(sequences, positions)
        cached_states = self._prefix_states
        if (
            cached_states
            and len(cached_states) * next(iter(cached_states.values())).nbytes > _MAX_STATE_BYTES
        ):
            cached_states.clear()
        digests = list(map(_digest_prefixes, sequences, positions))
        requested, requests = set[bytes](), []
        for tokens, indices, sequence_digests in zip(sequences, positions, digests, strict=True):
            pairs = zip(sequence_digests, indices, strict=True)
            missing = {digest: index for digest, index in pairs if digest not in cached_states}
            if missing := {
                digest: missing[digest] for digest in missing if digest not in requested
            }:
                requested.update(missing)
                requests.append((tokens, missing))
        computed = super().compute_hidden_states(
            [tokens for tokens, _ in requests], [list(missing.values()) for _, missing in requests]
        )
        for (_, missing), states in zip(requests, computed, strict=True):
            cached_states.update(zip(missing, states, strict=True))
        return [
            np.stack([cached_states[digest] for digest in sequence_digests])
            for sequence_digests in digests
        ]

    def clear_cache(self) -> None:
        super().clear_cache()
        self._prefix_states.clear()


def _digest_prefixes(tokens: Sequence[int], positions: Sequence[int]) -> list[bytes]:
    """Return a digest of `tokens` through each of the ascending `positions`."""
    array, hasher, start, digests = np.array(tokens, np.int32), hashlib.blake2b(), 0, []
    for position in positions:
        hasher.update(array[start : position + 1].tobytes())
        digests.append(hasher.digest())
        start = position + 1
    return digests
