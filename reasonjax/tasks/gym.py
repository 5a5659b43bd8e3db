"""Tasks from reasoning-gym, judged by its own scorers."""

import dataclasses
import re
from typing import Any

from reasonjax.data.problem import Problem
from reasonjax.data.records import plain
from reasonjax.errors import UserError, unknown
from reasonjax.tasks.generate import HELD_OUT, each
from reasonjax.tasks.options import parse_options, require_within
from reasonjax.tasks.overlap import fingerprint, set_aside
from reasonjax.tasks.task import Task, Verdict
from reasonjax.text.markers import split_thought

INSTRUCTION = "\nPut your final answer between <answer> and </answer>."
_TAGGED = re.compile(r"<answer>(.*)</answer>", re.DOTALL)


def gym_task(text: str) -> Task:
    """`text` is a name, then optionally its settings: chain_sum:max_terms=3,size=2000."""
    name, _, options = text.partition(":")
    generator = _generator(name, options)
    # The scorer needs an entry as it was made, which is not always plain JSON.
    entries = {f"reasoning-gym:{text}, problem {i}": e for i, e in enumerate(generator, 1)}
    problems = [_problem(entry, origin) for origin, entry in entries.items()]
    rest, held_out = set_aside(problems, HELD_OUT)
    taken = set(map(fingerprint, held_out))
    train = [problem for problem in rest if fingerprint(problem) not in taken]

    def check(problem: Problem, response: str) -> Verdict:
        response = split_thought(response).answer
        if response.count("<answer>") != 1 or not (match := _TAGGED.search(response)):
            return Verdict("unparseable")
        answer = match[1].strip()
        try:
            score = generator.score_answer(answer, entries[problem.origin])
        except Exception:  # some scorers fail on text that they did not expect
            return Verdict("error", answer)
        # Partial credit goes to text that merely contains the answer.
        return Verdict("correct" if score >= 1 else "wrong", answer)

    return Task(f"reasoning-gym:{name}", train, held_out, each(check))


def _generator(name: str, options: str) -> Any:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise UserError(
            "reasoning-gym: data needs an extra: pip install 'reasonjax[reasoning-gym]'."
        ) from None
    if name not in DATASETS:
        raise unknown("reasoning-gym task", name, DATASETS)
    defaults = {field.name: field.default for field in dataclasses.fields(DATASETS[name][1])}
    ours = {"size": 5000, "seed": 0}
    settings = ours | parse_options(name, options, defaults | ours)
    require_within("size", settings["size"], 1, 1_000_000)
    try:
        return create_dataset(name, **settings)
    except (AssertionError, ValueError) as error:
        raise UserError(f"reasoning-gym's {name} refuses its options: {error}") from error


def _problem(entry: dict[str, Any], origin: str) -> Problem:
    answer = None if entry["answer"] is None else str(entry["answer"])
    solution = answer and f"<answer>{answer}</answer>"
    prompt = entry["question"].strip() + INSTRUCTION
    return Problem(prompt, answer, solution, None, origin, {"metadata": plain(entry["metadata"])})
