"""Train a verifier that says Yes or No, at once or after critiques, and set it against an ORM."""

from dataclasses import replace

from reasonjax.loop import Method, Trained, stage, train
from reasonjax.methods.genrm import (
    Critiques,
    GenrmSettings,
    genrm,
    model_critiques,
    program_critique,
)
from reasonjax.model import Model, read_spec
from reasonjax.supervision import Results, Solutions, Supervision, compare, supervise
from reasonjax.verifiers.generative import Reading, as_genrm
from reasonjax.verifiers.requests import reply_limit


def main(settings: GenrmSettings) -> Trained:
    if settings.critique_model:
        read_spec(settings.critique_model)  # a mistyped name should not cost the sampling
    with supervise("genrm", settings) as work:
        by_program = settings.critiques > 0 and not settings.critique_model
        solutions = work.solutions(steps=by_program)
        critiques: Critiques | None = program_critique if by_program else None
        if settings.critique_model:
            critiques = model_critiques(work.run, solutions, settings)
        has_rivals = settings.rivals and settings.eval_size > 0
        rivals = _rivals(work, settings, solutions) if has_rivals else {}
        model, method = _verifier(work, settings, solutions, critiques)

        def measure(model: Model, when: str) -> Results:
            if when == "before":
                return {}
            models = {name: settings.load_model(folder) for name, folder in rivals.items()}
            return compare(work, models | {"genrm-cot" if critiques else "genrm": model})

        return train(work.run, model, work.task, replace(method, measure=measure))


def _verifier(
    work: Supervision, settings: GenrmSettings, solutions: Solutions, critiques: Critiques | None
) -> tuple[Model, Method]:
    model = as_genrm(work.model(), Reading())
    if critiques:
        texts = list(filter(None, map(critiques, solutions)))
        limit = settings.critique_tokens or reply_limit(model, texts)
        model = as_genrm(model, Reading(settings.critiques, limit))
    return model, genrm(
        model,
        solutions,
        critiques,
        batch_size=settings.batch_size,
        seed=settings.seed,
        solving_weight=settings.solving_weight,
    )


def _rivals(work: Supervision, settings: GenrmSettings, solutions: Solutions) -> dict[str, str]:
    """The folders of verifiers that start from the same weights and see the same solutions."""
    rivals = {}
    if any(solution.outcome is not None for solution in solutions):
        rivals["orm"] = work.train("orm", solutions, stage_name="orm").folder
    if settings.critiques:
        model, method = _verifier(work, settings, solutions, None)
        trained = stage(work.run, "genrm", work.settings, work.task, model, lambda _: method)
        rivals["genrm"] = trained.folder
    return rivals
