"""From settings to scores and results: all that `reasonjax score` does."""

from collections.abc import Callable
from dataclasses import dataclass

from reasonjax.data.solutions import read_solutions
from reasonjax.data.step_labels import LabelledSolution, by_problem
from reasonjax.errors import UserError
from reasonjax.evaluation.seen import without_seen
from reasonjax.evaluation.settings import ScoreSettings
from reasonjax.measure import folder
from reasonjax.model import load_model, require_verifier
from reasonjax.run_folder.summary import Results
from reasonjax.scorers import Score
from reasonjax.sharding import hosts
from reasonjax.tasks.task import Task
from reasonjax.verifiers.assess import assess, calibration_curves, scored_record
from reasonjax.verifiers.load import score_written


@dataclass(frozen=True)
class Scoring:
    solutions: list[LabelledSolution]  # in the file's order
    scores: list[Score]
    results: Results  # whichever the file's labels allow


def run_scoring(
    settings: ScoreSettings, tell: Callable[[str], None] = lambda message: None
) -> Scoring:
    """`tell` hears of notes and progress."""
    hosts.start()
    solutions = read_solutions(settings.file)
    require_verifier(settings.model)
    measured = _measured_questions(solutions, settings, tell)
    folder.claim(settings.out)

    tell(f"Scoring {len(solutions):,} solutions with {settings.model}")
    model = load_model(
        settings.model, layout=settings.layout, dtype=settings.dtype, trainable=False
    )
    scores = score_written(model, solutions, settings.reduction)
    kept = [at for at, one in enumerate(solutions) if one.problem.question in measured]
    test = [solutions[at] for at in kept], [scores[at] for at in kept]
    results = assess(*test, settings.threshold)
    samples = {"scored": map(scored_record, solutions, scores)}
    problems = [solution.problem for solution in solutions]
    folder.save("score", settings, problems, samples, results, calibration_curves(*test))
    return Scoring(solutions, scores, results)


def _measured_questions(
    solutions: list[LabelledSolution], settings: ScoreSettings, tell: Callable[[str], None]
) -> set[str]:
    """Every solution gets a score, but results leave out what the verifier trained on."""
    labelled = (one for one in solutions if one.outcome is not None or set(one.labels) != {None})
    problems = [group[0].problem for group in by_problem(labelled)]
    task = Task(settings.file, (), problems, lambda problems, responses: [])
    if problems and settings.seen == "drop":
        try:
            task = without_seen(task, [settings.model])
        except UserError as error:
            tell(f"The scores will not be measured against the labels. {error}")
            return set()
    for note in task.notes:
        tell(note)
    return {problem.question for problem in task.held_out}
