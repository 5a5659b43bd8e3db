"""A stand-in for the decoder that says what a test tells it to."""

import numpy as np

from reasonjax.sampler import Completion
from reasonjax.sampler.scripts import Draw


def spoken(tokenizer, text, sampling, limit):
    """As the decoder would stop it. A closing $ is the end token."""
    tokens = tokenizer.more(text.removesuffix("$")) + [tokenizer.end_ids[0]] * text.endswith("$")
    for count in range(1, min(limit, len(tokens)) + 1):
        said = tokenizer.decode(tokens[:count])
        reason = "stop" if any(stop in said for stop in sampling.stop) else "length"
        reason = "end" if tokens[count - 1] in tokenizer.end_ids else reason
        if reason != "length":
            break
    return Completion(np.array(tokens[:count]), -np.ones(count, np.float32), said, reason)


def play(script, tokenizer, pieces):
    """The script's result, when its draws give `pieces` in turn."""
    pieces, result = iter(pieces), None
    while True:
        try:
            need = script.send(result)
        except StopIteration as end:
            assert next(pieces, None) is None
            return end.value
        result = spoken(tokenizer, next(pieces), *need[1:]) if isinstance(need, Draw) else need()
