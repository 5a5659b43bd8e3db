"""Train a process reward model, and set it against an outcome model and a majority vote."""

from dataclasses import dataclass

from reasonjax.loop import Trained
from reasonjax.loop.verifier_settings import VerifierSettings
from reasonjax.model import Model
from reasonjax.supervision import Results, compare, supervise


@dataclass(frozen=True, kw_only=True)
class PrmSettings(VerifierSettings):
    rival: bool = True
    """When evaluating, also train an outcome model on the same solutions."""


def main(settings: PrmSettings) -> Trained:
    with supervise("prm", settings) as work:
        solutions = work.solutions(steps=True)
        rivals = {}
        if settings.rival and settings.eval_size and not work.from_file:
            rivals["orm"] = work.train("orm", solutions, stage_name="orm").folder

        def measure(prm: Model) -> Results:
            models = {name: work.settings.load_model(folder) for name, folder in rivals.items()}
            return compare(work, models | {"prm": prm})

        return work.train("prm", solutions, measure)
