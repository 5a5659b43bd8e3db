"""Given a and b, find the least n >= 0 with 3n + a >= b: n = max(0, ceil((b - a) / 3)).

The response must be one JSON object such as {"n":4}. Nothing is repaired.
"""

import json
from collections.abc import Callable
from decimal import Decimal
from random import Random

from reasonjax.data.problem import Problem
from reasonjax.errors import unknown
from reasonjax.tasks.generate import each, generate, one_in_five
from reasonjax.tasks.options import require_within
from reasonjax.tasks.task import Task, Verdict

# The prompt shows no example number, which a model could copy.
PROMPT = (
    "Find the smallest integer n >= 0 such that 3n + {a} >= {b}. "
    'Reply with only a JSON object of the form {{"n":<integer>}}.'
)
STRATA = ("b <= a", "gap divisible by 3", "other gap")


def least_n(numbers: range = range(100), split: str = "gap", size: int = 20_000) -> Task:
    """`split` holds out whole families with one gap b - a, the top of the range, or pairs."""
    require_within("numbers", numbers, 0, 10**12)
    top = numbers[len(numbers) * 4 // 5]
    rules: dict[str, Callable[[tuple[int, int]], bool]] = {
        # 5 and 3 have no common factor, so each stratum gives up a fifth of its gaps.
        "gap": lambda pair: (pair[1] - pair[0]) % 5 == 3,
        "range": lambda pair: max(pair) >= top,
        "pair": lambda pair: one_in_five(*pair),
    }
    if split not in rules:
        raise unknown("split", split, rules)

    def draw(random: Random, stratum: str) -> tuple[int, int] | None:
        a, b = random.choice(numbers), random.choice(numbers)
        return (a, b) if _stratum(a, b) == stratum else None

    train, held_out = generate(
        "least-n", strata=STRATA, draw=draw, is_held_out=rules[split], render=render, size=size
    )
    max_tokens = 10 + len(str(numbers[-1]))
    return Task("least-n", train, held_out, each(check), max_tokens, {"always 0": '{"n":0}'})


def _stratum(a: int, b: int) -> str:
    return STRATA[0 if b <= a else 1 if (b - a) % 3 == 0 else 2]


def render(pair: tuple[int, int], origin: str = "") -> Problem:
    a, b = pair
    n = max(0, (b - a + 2) // 3)
    prompt = PROMPT.format(a=a, b=b)
    return Problem(prompt, str(n), f'{{"n":{n}}}', _stratum(a, b), origin, {"a": a, "b": b})


def check(problem: Problem, response: str) -> Verdict:
    """Structure, then type, then value: the first fault names the category."""
    try:
        # Objects become tuples of pairs, which shows duplicate keys. Integers become Decimals,
        # which tells them from booleans and allows any length.
        value = json.loads(
            response, object_pairs_hook=tuple, parse_int=Decimal, parse_constant=_refuse
        )
    except (ValueError, RecursionError):
        return Verdict("invalid_json")
    if not isinstance(value, tuple):
        return Verdict("not_object")
    keys = [key for key, _ in value]
    if len(set(keys)) < len(keys):
        return Verdict("duplicate_key")
    if keys != ["n"]:
        return Verdict("wrong_keys")
    n, least = value[0][1], int(problem.answer or 0)
    if not isinstance(n, Decimal):
        return Verdict("wrong_type")
    if n == least:
        return Verdict("correct", problem.answer)
    return Verdict("too_small" if n < least else "too_large", str(n))


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
