"""Per-step DPO: find the step at which each wrong sample was lost, and train against it."""

from dataclasses import dataclass

import jax

from reasonjax.config import require_at_least
from reasonjax.loop import Trained, open_run, starting_model, train
from reasonjax.loop.preferences import attempt_problems
from reasonjax.methods.dpo import DpoSettings, dpo
from reasonjax.methods.step_dpo import pit_records
from reasonjax.model import is_from_scratch
from reasonjax.tasks.load import load_task
from reasonjax.tasks.task import require_answers
from reasonjax.verifiers.rankings import Ranking
from reasonjax.warm_start import warm_start


@dataclass(frozen=True, kw_only=True)
class StepDpoSettings(DpoSettings):
    problems: int = 512
    rollouts: int = 5
    """Continuations from each step of a wrong sample. The pit is where the last of them fails."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, rollouts=1)


def main(settings: StepDpoSettings) -> Trained:
    task = load_task(settings, hold_out=settings.eval_size)
    require_answers(
        task.train, "Steps are valued by the answers they lead to: set --answer-column."
    )
    rate = 1e-4 if is_from_scratch(settings.model) else 1e-6
    settings = settings.resolved(task, learning_rate=rate)
    with open_run("step-dpo", settings, task) as run:
        model = starting_model(settings, task, warm_start(run, settings, task))

        def find_pits() -> list[dict[str, object]]:
            rollout = attempt_problems(model, task, task.train, settings)
            sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed)
            return pit_records(model, task, rollout, sampling, rollouts=settings.rollouts, key=key)

        rankings = [Ranking(**record["ranking"]) for record in run.keep("pits", find_pits)]
        return train(run, model, task, dpo(model, rankings, settings))
