"""The held-out test of verifiers."""

from collections.abc import Sequence
from dataclasses import replace

from reasonjax.model import Model
from reasonjax.scorers import Score
from reasonjax.supervision.work import Results, Solutions, Supervision
from reasonjax.verifiers import labelling, selection
from reasonjax.verifiers.assess import assess, scored_record
from reasonjax.verifiers.load import can_read, load_scorer, score_written


def compare(work: Supervision, verifiers: dict[str, Model]) -> Results:
    """Test verifiers on the same held-out solutions. The last one's scores are logged.

    Sampled solutions give best-of-N, beside the majority; a file's give what its labels allow.
    """
    results: Results = {}
    for suffix, test in work.tests.items():
        given = work.given(test.held_out)
        if given:
            found = _assess(work, verifiers, given)
        else:
            found = _select(work, verifiers, suffix) if test.held_out else {}
        results |= {name + suffix: result for name, result in found.items()}
    return results


def _select(work: Supervision, verifiers: dict[str, Model], suffix: str) -> Results:
    rollout, reduction = work.held_out[suffix], work.settings.reduction
    scores = {
        name: rollout.score(load_scorer(model, reduction=reduction))
        for name, model in verifiers.items()
    }
    results, curve = selection.compare(rollout, scores)
    work.run.plot(
        f"best-of-n{suffix.replace(', ', '-')}", replace(curve, title=curve.title + suffix)
    )
    *_, (name, last) = scores.items()
    firsts = [labelling.by_answer(group[0]) for group in rollout.groups]
    _log(work, name + suffix, firsts, [group[0] for group in last])
    return results


def _assess(work: Supervision, verifiers: dict[str, Model], solutions: Solutions) -> Results:
    results: Results = {}
    readable = [one for one in solutions if all(can_read(v, one) for v in verifiers.values())]
    if dropped := len(solutions) - len(readable):
        work.run.warn("too-long", f"{dropped:,} held-out solutions exceed the context.")
    solutions = readable
    for name, model in verifiers.items():
        scores = score_written(model, solutions, work.settings.reduction)
        found = assess(solutions, scores)
        results |= {f"{name} {measure}": result for measure, result in found.items()}
    _log(work, name, solutions, scores)
    return results


def _log(work: Supervision, name: str, solutions: Solutions, scores: Sequence[Score]) -> None:
    pairs = list(zip(solutions, scores, strict=True))[: work.settings.logged_samples]
    records = [scored_record(*pair) for pair in pairs]
    work.run.log(work.settings.steps, f"after, {name}", records, None)
