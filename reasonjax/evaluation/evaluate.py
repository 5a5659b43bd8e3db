"""Sample, judge, select and count, as separate stages."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.judge import check, judge
from reasonjax.evaluation.statistics import count_categories, estimate, majority, pass_at_k
from reasonjax.model import Model
from reasonjax.replies import respond
from reasonjax.sampler import Completion, Sampling, encode_prompts
from reasonjax.scorers import Attempt
from reasonjax.tasks.task import Task, Verdict

type Result = dict[str, Any]  # an entry of summary.json's "results"


@dataclass(frozen=True)
class Evaluation:
    problems: Sequence[Problem]
    completions: list[list[Completion]]  # [problem][sample]
    verdicts: list[list[Verdict]]  # [problem][sample]

    def result(self) -> Result:
        """How often the delivered answer was right: the one sample, or the majority's.

        With several samples there are also `sampled` (the accuracy of one of them), `pass_at`
        (by k) and `any_correct`. The last two need the reference to pick, so no user gets them.
        """
        delivered = [group[majority([v.answer for v in group])] for group in self.verdicts]
        tokens = sum(completion.sampled for group in self.completions for completion in group)
        result = summarise(self.problems, delivered, tokens)
        samples = len(self.verdicts[0])
        if samples == 1:
            return result
        right = [sum(verdict.correct for verdict in group) for group in self.verdicts]
        ks = sorted({2**power for power in range(samples.bit_length())} | {samples})
        pass_at = {str(k): estimate([pass_at_k(samples, c, k) for c in right]) for k in ks}
        return result | {
            "samples": samples,
            "sampled": pass_at["1"],
            "pass_at": pass_at,
            "any_correct": pass_at[str(samples)],
            "sample_categories": count_categories(v.category for g in self.verdicts for v in g),
        }

    def records(self) -> list[dict[str, Any]]:
        """A row of samples.jsonl for each completion."""
        return [
            Attempt(problem, completion, verdict).record()
            for problem, group, verdicts in zip(
                self.problems, self.completions, self.verdicts, strict=True
            )
            for completion, verdict in zip(group, verdicts, strict=True)
        ]


def evaluate(
    model: Model,
    task: Task,
    problems: Sequence[Problem],
    sampling: Sampling,
    *,
    samples: int = 1,
    key: jax.Array,
) -> Evaluation:
    """Answer each problem `samples` times, and judge every answer."""
    require_measurable(problems, sampling, samples)
    prompts = encode_prompts(model, problems, sampling.room)
    completions = respond(model, task, problems, prompts, sampling, samples=samples, key=key)
    return Evaluation(problems, completions, judge(task, problems, completions))


def require_measurable(problems: Sequence[Problem], sampling: Sampling, samples: int) -> None:
    if samples > 1 and sampling.temperature == 0:
        raise UserError(
            f"Greedy decoding would give {samples} copies of one answer. "
            "Set a temperature above 0, or take one sample."
        )
    require_answered(problems)


def require_answered(problems: Sequence[Problem]) -> None:
    if not problems:
        raise UserError("There are no problems to evaluate.")
    for problem in problems:
        if not problem.answer:
            raise UserError(
                f"{problem.origin or 'A problem'} has no answer to grade against. "
                "Give every evaluated problem one."
            )


def control_results(task: Task, problems: Sequence[Problem]) -> dict[str, Result]:
    """What each of the task's fixed responses scores, such as always answering 0."""
    return {
        name: summarise(problems, check(task, [(problem, text) for problem in problems]), 0)
        for name, text in task.controls.items()
    }


def equal_budget_evaluations(
    base: Model,
    trained: Model,
    task: Task,
    problems: Sequence[Problem],
    sampling: Sampling,
    samples: int,
    key: jax.Array,
) -> dict[str, Evaluation]:
    """Each model once and `samples` times, with the same sampling settings throughout.

    "Once" is the first of the samples, so that only selection separates it from the vote.
    """
    if samples < 2:
        raise UserError("The equal-budget comparison needs at least 2 samples.")
    evaluations = {}
    for name, model in (("base", base), ("trained", trained)):
        several = evaluate(model, task, problems, sampling, samples=samples, key=key)
        evaluations[f"{name} once"] = dataclasses.replace(
            several,
            completions=[group[:1] for group in several.completions],
            verdicts=[group[:1] for group in several.verdicts],
        )
        evaluations[f"{name} vote of {samples}"] = several
    return evaluations


def summarise(problems: Sequence[Problem], delivered: list[Verdict], tokens: int) -> Result:
    strata = defaultdict(list)
    for problem, verdict in zip(problems, delivered, strict=True):
        if problem.stratum is not None:
            strata[problem.stratum].append(verdict.correct)
    return estimate([verdict.correct for verdict in delivered]) | {
        "tokens": tokens,
        "categories": count_categories(verdict.category for verdict in delivered),
        "strata": {name: estimate(strata[name]) for name in sorted(strata)},
    }
