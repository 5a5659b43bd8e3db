"""Step labels without people. Each solution records the source of its labels."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from reasonjax.data.step_labels import NO_ERROR, LabelledSolution, labels_to_error
from reasonjax.model import Model
from reasonjax.sampler import Sampling
from reasonjax.scorers import Attempt
from reasonjax.tasks.task import StepChecker, Task
from reasonjax.text.markers import without_thought_markers
from reasonjax.text.steps import split_steps
from reasonjax.verifiers.heads import score_solutions
from reasonjax.verifiers.metrics import first_error
from reasonjax.verifiers.values import Solution, step_values

type Solutions = Sequence[LabelledSolution]

MOST_NEGATIVE = 0.2  # a larger PRM calls a step wrong above this chance (Lightman et al. 2023)


def by_answer(attempt: Attempt) -> LabelledSolution:
    """The attempt's outcome, if it has one, and no step labels."""
    steps = tuple(split_steps(attempt.completion.text))
    outcome = attempt.verdict.correct if attempt.verdict else None
    finished = attempt.completion.stop_reason != "length"
    source = "answer" if attempt.verdict else ""
    return LabelledSolution(attempt.problem, steps, (None,) * len(steps), outcome, source, finished)


def by_checker(check_steps: StepChecker, solutions: Solutions) -> list[LabelledSolution]:
    """Exact labels. If every line is right and yet the answer is not, the fault was to stop."""

    def error_in(solution: LabelledSolution) -> int:
        categories = check_steps(solution.problem, without_thought_markers(solution.text))
        if categories and categories[-1] != "correct":
            return min(len(categories), len(solution.steps)) - 1
        stopped_early = solution.finished and solution.outcome is False
        return len(solution.steps) - 1 if stopped_early else NO_ERROR

    return [_with_error(solution, error_in(solution), "checker") for solution in solutions]


def by_rollouts(
    model: Model,
    task: Task,
    solutions: Solutions,
    sampling: Sampling,
    *,
    rollouts: int,
    soft: bool,
    key: jax.Array,
) -> list[LabelledSolution]:
    """Math-Shepherd (Wang et al. 2023): the share of rollouts from a step that end right (soft),
    or whether any does (hard). These are numbers, so the steps after a 0 are supervised too.
    """
    written = [
        Solution.written(model.tokenizer.lenient, one.problem, one.steps, bool(one.outcome))
        for one in solutions
    ]
    values = step_values(model, task, written, sampling, rollouts=rollouts, key=key)
    source = f"{'soft' if soft else 'hard'} rollouts of {model.name}"
    return [
        replace(one, labels=tuple(float(q if soft else q > 0) for q in value[1:]), source=source)
        for one, value in zip(solutions, values, strict=True)
    ]


def by_prm(teacher: Model, solutions: Solutions) -> list[LabelledSolution]:
    """The first step whose P(negative) is over a fifth is the error."""
    return [
        _with_error(solution, first_error(score.steps, 1 - MOST_NEGATIVE), f"prm {teacher.name}")
        for solution, score in zip(solutions, score_solutions(teacher, solutions), strict=True)
    ]


def outcome_from_steps(solution: LabelledSolution) -> LabelledSolution:
    """Call a solution right if no step is wrong, which a lucky answer cannot fool."""
    error = solution.first_error
    return replace(solution, outcome=None if error is None else error == NO_ERROR)


def _with_error(solution: LabelledSolution, error: int, source: str) -> LabelledSolution:
    return replace(solution, labels=labels_to_error(len(solution.steps), error), source=source)
