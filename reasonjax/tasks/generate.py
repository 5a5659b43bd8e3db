"""What the built-in tasks share: drawing problems for training and for holding out.

A task draws *cases*, the few numbers that define a problem, and has a rule that says which side a
case is on. The rule looks at the case alone, so the sides cannot meet.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from random import Random

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.tasks.options import require_within
from reasonjax.tasks.task import Checker, Verdict

HELD_OUT = 1000
_TRIES = 2000  # after this many draws in vain, a stratum has run out


def one_in_five(*family: int | str) -> bool:
    """True for a fixed, scattered fifth of all families."""
    return zlib.crc32(repr(family).encode()) % 5 == 0


def each(check: Callable[[Problem, str], Verdict]) -> Checker:
    """The checker that applies `check` to one response at a time."""
    return lambda problems, responses: [
        check(problem, response) for problem, response in zip(problems, responses, strict=True)
    ]


def generate[Stratum, Case: Hashable](
    name: str,
    *,
    strata: Sequence[Stratum],
    draw: Callable[[Random, Stratum], Case | None],
    is_held_out: Callable[[Case], bool],
    render: Callable[[Case, str], Problem],
    size: int,
    balanced: bool = True,
) -> tuple[list[Problem], list[Problem]]:
    """`size` training problems, which may repeat, and distinct held-out ones.

    Strata take turns. `draw` may fail by returning None; `render` takes a case and its origin.
    When a stratum runs out of held-out cases, the others stop too if `balanced`.
    """
    require_within("size", size, 1, 1_000_000)
    random = Random(0)
    taken: set[Case] = set()

    def find(stratum: Stratum, held_out: bool) -> Case | None:
        for _ in range(_TRIES):
            case = draw(random, stratum)
            if case is not None and is_held_out(case) == held_out and case not in taken:
                return case
        return None

    found: dict[Stratum, list[Case]] = {stratum: [] for stratum in strata}
    active = list(strata)
    while active and len(taken) < HELD_OUT:
        for stratum in active.copy():
            if (case := find(stratum, True)) is None:
                active.remove(stratum)
            else:
                taken.add(case)
                found[stratum].append(case)
    fewest = min(map(len, found.values()))
    held_out = _interleave([cases[:fewest] if balanced else cases for cases in found.values()])

    train: list[Problem] = []
    for i in range(size):
        if not fewest or (case := find(strata[i % len(strata)], False)) is None:
            raise UserError(f"These options leave {name} too few problems. Widen its ranges.")
        train.append(render(case, f"{name}, problem {i + 1}"))
    return train, [render(c, f"{name}, held-out problem {i}") for i, c in enumerate(held_out, 1)]


def _interleave[T](groups: list[list[T]]) -> list[T]:
    """Merge the groups so that each prefix has them in the proportions of the whole."""
    placed = [((i + 0.5) / len(group), item) for group in groups for i, item in enumerate(group)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
