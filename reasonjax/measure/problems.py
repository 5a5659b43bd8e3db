"""The problems that a command measures. Mistakes show here, before the wait for a model."""

from collections.abc import Callable, Sequence

from reasonjax.data.problem import Problem
from reasonjax.evaluation.evaluate import require_answered
from reasonjax.evaluation.seen import without_seen
from reasonjax.evaluation.settings import MeasureSettings
from reasonjax.model import require_policy
from reasonjax.search.verifier import check_verifier
from reasonjax.sharding import hosts
from reasonjax.tasks.load import load_evaluation
from reasonjax.tasks.task import Task


def problems_to_measure(
    settings: MeasureSettings,
    policies: Sequence[str | None],
    verifier: str | None,
    tell: Callable[[str], None],
) -> tuple[Task, list[Problem]]:
    hosts.start()
    task = load_evaluation(settings)
    if settings.seen == "drop":
        task = without_seen(task, list(filter(None, [*policies, verifier])))
    for note in task.notes:
        tell(note)
    problems = list(task.held_out[: settings.eval_size])
    require_answered(problems)
    for name in filter(None, policies):
        require_policy(name)
    if verifier:
        check_verifier(verifier)
    return task, problems
