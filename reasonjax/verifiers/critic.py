"""A critic: a model that reads a solution and says in words which step is wrong."""

import dataclasses
from collections.abc import Sequence

import jax

from reasonjax.data.problem import Problem
from reasonjax.data.step_labels import NO_ERROR, LabelledSolution
from reasonjax.model import Model, with_heads
from reasonjax.sampler import Completion, Sampling, generate
from reasonjax.scorers import Score
from reasonjax.tasks.options import parse_options
from reasonjax.verifiers import highlights
from reasonjax.verifiers.requests import distinct, encode_requests, request, require_spelled
from reasonjax.words import with_words

INSTRUCTION = "Quote any wrong step in a code block, and say what is wrong with it."
WORDS = (INSTRUCTION, *highlights.WORDS)


def as_critic(model: Model, tokens: int) -> Model:
    """`tokens` is the limit on a critique. It travels with the model, in its role."""
    return with_heads(with_words(model, WORDS), {}, f"critic:tokens={tokens}")


def critique_limit(critic: Model) -> int:
    return parse_options("critic", critic.role.partition(":")[2], {"tokens": 0}).get("tokens", 256)


def critique_problem(solution: LabelledSolution) -> Problem:
    """Reviewing a solution, as a problem whose answer is the first error, if labels give one."""
    error, columns = solution.first_error, {"steps": list(solution.steps)}
    asked = dataclasses.replace(request(solution, INSTRUCTION), columns=columns)
    if error is None:
        return asked
    return dataclasses.replace(
        asked,
        answer=str(error),
        solution=highlights.write_critique(solution),
        stratum="sound" if error == NO_ERROR else "faulty",
    )


def criticise(critic: Model, problems: Sequence[Problem]) -> list[Completion]:
    """The greedy critique for each `critique_problem`."""
    limit = critique_limit(critic)
    prompts, at = distinct(encode_requests(critic, problems, limit))
    critiques = generate(critic, prompts, Sampling(limit, 0), key=jax.random.key(0))
    return [critiques[place][0] for place in at]


def critic_scores(critic: Model, solutions: Sequence[LabelledSolution]) -> list[Score]:
    """1 for an approval, and otherwise 0. A step gets 0 if it is quoted, or nothing can be read."""
    require_spelled(critic, solutions)
    problems = [critique_problem(one) for one in solutions]

    def score(steps: list[str], critique: Completion) -> Score:
        quoted = highlights.highlighted_steps(critique.text, steps)
        if quoted is None or critique.stop_reason == "length":
            return Score(0.0, (0.0,) * len(steps), unparseable=True, critique=critique.text)
        each_step = tuple(float(at not in quoted) for at in range(len(steps)))
        return Score(float(not quoted), each_step, critique=critique.text)

    pairs = zip(problems, criticise(critic, problems), strict=True)
    return [score(problem.columns["steps"], critique) for problem, critique in pairs]
