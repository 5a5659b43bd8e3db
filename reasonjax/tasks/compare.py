"""Say which of two numbers is larger, or smaller.

Only the bare number is correct. A right answer inside other text has its own category, so that a
gain in format can be told from a gain in substance.
"""

import re
from itertools import product
from random import Random

from reasonjax.data.problem import Problem
from reasonjax.errors import unknown
from reasonjax.tasks.generate import each, generate, one_in_five
from reasonjax.tasks.options import require_within
from reasonjax.tasks.task import Task, Verdict

type Case = tuple[int, int, str]  # the two numbers in order, and "larger" or "smaller"

# Told to reply with a number alone, a small model never does, and so earns no reward to learn from.
_EXAMPLES = [
    {"role": "user", "content": "Which is larger, 7 or 20?"},
    {"role": "assistant", "content": "20"},
    {"role": "user", "content": "Which is smaller, 4 or 15?"},
    {"role": "assistant", "content": "4"},
]
_NUMBER = r"(?<![\d.])(\d+(?:\.\d+)?)"
_UP = "larger|largest|greater|greatest|bigger|biggest|higher|highest|more|>"
_DOWN = "smaller|smallest|lesser|less|least|lower|lowest|<"
_ORDER = f"({_UP}|{_DOWN}|answer)"
_NUMBER_FIRST = re.compile(rf"{_NUMBER}(?: is (?:the |a |much |slightly )?| ?(?=[<>])){_ORDER}")
_NUMBER_LAST = re.compile(rf"{_ORDER}(?: number| one)?(?: is:?|:) {_NUMBER}(?!\d| (?:is|or) )")


def compare(
    digits: range = range(4, 5), shared: range = range(1), ask: str = "both", size: int = 20_000
) -> Task:
    """Both numbers have one length, and agree in at least `shared` leading digits."""
    require_within("digits", digits, 1, 30)
    require_within("shared", shared, 0, digits[0] - 1)

    questions = {"both": ("larger", "smaller"), "larger": ("larger",), "smaller": ("smaller",)}
    if ask not in questions:
        raise unknown("question to ask", ask, questions)

    def draw(random: Random, stratum: tuple[str, bool]) -> Case | None:
        asked, answer_first = stratum
        length, prefix = random.choice(digits), random.choice(shared)
        low, high, block = 10 ** (length - 1), 10**length, 10 ** (length - prefix)
        a = random.randrange(low, high)
        b = a - a % block + random.randrange(block) if prefix else random.randrange(low, high)
        if a == b:
            return None
        return (a, b, asked) if ((a > b) == (asked == "larger")) == answer_first else (b, a, asked)

    train, held_out = generate(
        "compare",
        strata=list(product(questions[ask], (True, False))),
        draw=draw,
        is_held_out=lambda case: one_in_five(*sorted(case[:2])),
        render=render,
        size=size,
    )
    # Room for a sentence that names both numbers, so that wordy answers can be judged.
    return Task("compare", train, held_out, each(check), max_tokens=12 + 2 * digits[-1])


def render(case: Case, origin: str = "") -> Problem:
    a, b, asked = case
    answer = max(a, b) if asked == "larger" else min(a, b)
    question = {"role": "user", "content": f"Which is {asked}, {a} or {b}?"}
    stratum = f"{asked}, {'first' if answer == a else 'second'}"
    columns = {"a": a, "b": b, "asked": asked}
    return Problem([*_EXAMPLES, question], str(answer), str(answer), stratum, origin, columns)


def check(problem: Problem, response: str) -> Verdict:
    if response.strip() == problem.answer:
        return Verdict("correct", problem.answer)
    answer = _answer_given(problem, response)
    if answer is None:
        return Verdict("unparseable")
    return Verdict("right_but_wordy" if answer == problem.answer else "wrong", answer)


def _answer_given(problem: Problem, response: str) -> str | None:
    """The number that the response's claims agree on, or else the only number that it names."""
    text = " ".join(re.sub(r"(?<=\d),(?=\d{3}(?!\d))|[*$\"]", "", response.lower()).split())
    if re.search(r"\b(?:not|neither|equal)\b|n't", text):
        return None
    a, b, asked = (str(problem.columns[key]) for key in ("a", "b", "asked"))
    opposite = (_DOWN if asked == "larger" else _UP).split("|")
    claims = _NUMBER_FIRST.findall(text) + [pair[::-1] for pair in _NUMBER_LAST.findall(text)]
    # To call one number the smaller is to call the other the larger.
    answers = {
        {a: b, b: a}.get(number, number) if order in opposite else number
        for number, order in claims
    } or set(re.findall(_NUMBER, text))
    return answers.pop() if len(answers) == 1 else None
