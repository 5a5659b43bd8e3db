"""The order in which training reads its problems."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from reasonjax.errors import UserError


def stream[T](
    problems: Sequence[T], *, batch_size: int, seed: int, host: int = 0, hosts: int = 1
) -> Callable[[int], list[T]]:
    """A function from a step (from 0) to this host's share of that step's batch.

    Epochs follow one another without end, each in a new order. The global batch depends on the
    step and the seed alone, so a run resumes from its step number, on any number of hosts.
    Shares are contiguous; they may be uneven or empty, but every host has one at every step.
    """
    import grain

    if not problems:
        raise UserError("There are no problems to train on.")
    # Not grain's `shuffle`: in 0.2.19 it is no permutation of 65,537 items, and takes
    # milliseconds for each item of a small data set.
    epochs = grain.MapDataset.source([len(problems)]).repeat().seed(seed % 2**32)
    orders = epochs.random_map(lambda count, random: random.permutation(count))
    order_of = lru_cache(maxsize=2)(orders.__getitem__)
    share = range(batch_size * host // hosts, batch_size * (host + 1) // hosts)

    def batch(step: int) -> list[T]:
        places = (divmod(step * batch_size + i, len(problems)) for i in share)
        return [problems[order_of(epoch)[index]] for epoch, index in places]

    return batch
