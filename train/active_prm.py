"""Spend step labels on convincing wrong answers, and compare that with spending them at random."""

from reasonjax.data.step_labels import distinct
from reasonjax.evaluation.efficiency import data_efficiency
from reasonjax.loop import Trained
from reasonjax.methods.active import ActiveSettings, at_random, convincing
from reasonjax.model import Model, require_verifier
from reasonjax.report.curves import Curve, Point
from reasonjax.supervision import Results, Solutions, Supervision, compare, supervise
from reasonjax.verifiers.load import score_written


def main(settings: ActiveSettings) -> Trained:
    if settings.selector:
        require_verifier(settings.selector)
    with supervise("active-prm", settings) as work:
        *others, (_, largest) = (sets := training_sets(work, settings)).items()
        folders = {name: work.train("prm", some, stage_name=name).folder for name, some in others}

        def measure(prm: Model) -> Results:
            models = [*map(settings.load_model, folders.values()), prm]
            results = compare(work, dict(zip(sets, models, strict=True)))
            return results | efficiency(work, sets, results)

        return work.train("prm", largest, measure)


def training_sets(work: Supervision, settings: ActiveSettings) -> dict[str, Solutions]:
    """By the way of choosing and the budget. The last is the run's own: the largest active one."""

    def labelled(name: str, solutions: Solutions) -> Solutions:
        return work.keep(name, lambda: work.label(name, solutions)) if solutions else []

    pool = distinct(work.solutions(steps=False))
    drawn = at_random(pool, settings.first_labels, settings.seed)
    first, taken = labelled("first", drawn), set(map(id, drawn))
    pool = [solution for solution in pool if id(solution) not in taken]
    selector = settings.selector or work.train("prm", first, stage_name="selector").folder
    scores = [score.value for score in score_written(settings.load_model(selector), pool)]

    sets, overall = {}, settings.choose == "overall"
    for each in sorted(settings.budgets):
        ways = {"active": convincing(pool, scores, each, settings.wrong_share, overall=overall)}
        if settings.control and settings.eval_size:
            ways = {"uniform": at_random(pool, each, settings.seed)} | ways
        for way, chosen in ways.items():
            sets[f"{way}-{each}"] = first + labelled(f"{way}-{each}", chosen)
    return sets


def efficiency(work: Supervision, sets: dict[str, Solutions], results: Results) -> Results:
    """Best-of-N accuracy over the number of labelled solutions, for each way of choosing them."""
    lines: dict[str, list[Point]] = {}
    for name, solutions in sets.items():
        if one := results.get(name):
            point = Point(len(solutions), one["accuracy"], one["low"], one["high"])
            lines.setdefault(name.partition("-")[0], []).append(point)
    if "uniform" not in lines:
        return {}
    work.run.plot("labels", Curve("Best of N", "labelled solutions", "accuracy", lines, log_x=True))
    if all(line[-1].y <= (line[0].high or 1) for line in lines.values()):
        work.run.warn("flat", "More labels brought no clear gain, so efficiency is not measured.")
        return {}
    active, uniform = ({int(p.x): p.y for p in lines[way]} for way in ("active", "uniform"))
    found = data_efficiency(active, uniform)
    if found.kind == "unknown":
        return {}
    return {f"data efficiency, {found.kind}": {"value": found.factor, "n": len(active)}}
