"""Train an outcome reward model, and set it against a majority vote."""

from reasonjax.loop import Trained
from reasonjax.loop.verifier_settings import VerifierSettings
from reasonjax.supervision import compare, supervise


def main(settings: VerifierSettings) -> Trained:
    with supervise("orm", settings) as work:
        return work.train(
            "orm", work.solutions(steps=False), lambda orm: compare(work, {"orm": orm})
        )
