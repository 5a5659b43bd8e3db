"""Train an outcome or process reward model on labelled solutions."""

from collections.abc import Sequence

from reasonjax.data.step_labels import LabelledSolution
from reasonjax.loop import Experience, Method, Step
from reasonjax.loop.solutions import solutions_by_step, usable_solutions
from reasonjax.model import Model
from reasonjax.sampler.prompts import surely_fits
from reasonjax.verifiers import heads
from reasonjax.verifiers.loss import VerifierLoss, with_imitation


def verifier(
    model: Model,
    solutions: Sequence[LabelledSolution],
    *,
    batch_size: int,
    seed: int,
    solving_weight: float = 0.0,
) -> Method:
    """`model` comes from `heads.with_head`. Every labelled token or step counts alike.

    The method measures nothing: replace its `measure` with the test that suits the labels.
    """
    example_of = heads.process_example if model.role == "prm" else heads.outcome_example
    usable, notes = _usable(model, solutions)
    solutions_at = solutions_by_step(usable, batch_size, seed)

    def collect(step: Step) -> Experience:
        batch = solutions_at(step.number)
        labelled = [example_of(model.tokenizer, one) for one in batch]
        imitated = batch if solving_weight else []
        vouched = (heads.vouched_for(model.tokenizer, one, model.role) for one in imitated)
        examples = with_imitation(labelled, list(filter(None, vouched)), solving_weight)
        return Experience([examples], {"epoch": (step.number + 1) * batch_size / len(usable)})

    loss = VerifierLoss(model.role, solving_weight > 0)
    return Method(collect, loss, measure=lambda model, when: {}, notes=notes)


def _usable(
    model: Model, solutions: Sequence[LabelledSolution]
) -> tuple[list[LabelledSolution], tuple[str, ...]]:
    """Those that have the labels this verifier needs, and that fit its context uncut."""
    context, needs = model.params.spec.context, "step label" if model.role == "prm" else "outcome"

    def fault(solution: LabelledSolution) -> str | None:
        labels = solution.labels if model.role == "prm" else [solution.outcome]
        if all(label is None for label in labels):
            return f"have no {needs}"
        fits = surely_fits(solution.problem, context, solution.text)
        fits = fits or len(heads.encode(model.tokenizer, solution)[0]) <= context
        return None if fits else f"exceed the model's context of {context} tokens"

    return usable_solutions(solutions, fault)
