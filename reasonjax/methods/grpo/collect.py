"""One step: sample groups, score them, and turn them into weighted examples."""

import time
from collections import defaultdict
from collections.abc import Callable

import jax
import numpy as np

from reasonjax import forward
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.loop import Experience, Method, Step
from reasonjax.loop.method import problems_by_step
from reasonjax.loop.watch import Watch
from reasonjax.methods.grpo import examples
from reasonjax.methods.grpo.compiled import compiled_steps
from reasonjax.methods.grpo.loss import GrpoLoss
from reasonjax.methods.grpo.replace import useful_groups
from reasonjax.methods.grpo.report import NO_SIGNAL, report
from reasonjax.methods.grpo.settings import GrpoSettings
from reasonjax.model import Model
from reasonjax.replies import respond
from reasonjax.rewards.scored import Scored, check_problems
from reasonjax.rollouts import judged
from reasonjax.sampler import encode_prompts
from reasonjax.scorers import Scorer, correct
from reasonjax.tasks.dialogues.format import is_dialogue
from reasonjax.tasks.task import Task


def grpo(
    model: Model,
    task: Task,
    scorers: dict[str, Scorer],
    settings: GrpoSettings,
    watch: Watch | None = None,
) -> Method:
    if settings.length_cushion and is_dialogue(task.train[0].columns):
        raise UserError("A dialogue has a limit for each turn, and not one. Drop --length-cushion.")
    is_checked = settings.chooses_by_pass_rate or settings.combine == "outrank"
    need_answers = is_checked or correct in scorers.values()
    check_problems(model, task, settings.sampling(0).room, need_answers=need_answers)
    # Replacements have an order of their own, so that every problem still gets its turn.
    problems_at, spares_at = (
        problems_by_step(task.train, settings.prompts_per_step, settings.seed + offset)
        for offset in (0, 2**31)
    )

    def collect(step: Step) -> Experience:
        sampler = _Sampler(step, task, scorers, settings)
        scored = sampler.draw(problems_at(step.number), step.key)
        samples, credit = examples.assess(step, scored, settings)
        metrics, records = report(step, scored, credit.metrics, settings, watch)
        if settings.replaces_groups:
            kept, found = useful_groups(scored, sampler.spares(spares_at), settings)
            metrics |= found
            if kept is None:
                return Experience([], metrics | sampler.seconds, records, NO_SIGNAL)
            samples, credit = examples.assess(step, kept, settings)
        return Experience(
            examples.updates(step, samples, credit.advantage, settings),
            metrics | sampler.seconds,
            records,
            None if credit.advantage.any() else NO_SIGNAL,
            reference_states=sampler.reference_states,
        )

    return Method(
        collect,
        GrpoLoss.of(settings),
        needs_reference=settings.kl > 0,
        reference_every=settings.reference_every,
        compiled=compiled_steps(model, task, scorers, problems_at, settings, watch),
    )


class _Sampler:
    """Draws scored groups for one step, and times that."""

    def __init__(
        self, step: Step, task: Task, scorers: dict[str, Scorer], settings: GrpoSettings
    ) -> None:
        self._step, self._task, self._scorers, self._settings = step, task, scorers, settings
        self.seconds: dict[str, float] = defaultdict(float)
        self.reference_states: list[jax.Array] | None = None

    def draw(self, problems: list[Problem], key: jax.Array) -> Scored:
        model, settings, started = self._step.model, self._settings, time.perf_counter()
        sampling = settings.sampling(settings.temperature)
        prompts = encode_prompts(model, problems, sampling.room)
        groups = respond(
            model, self._task, problems, prompts, sampling, samples=settings.group_size, key=key
        )
        sampled = time.perf_counter()
        self._start_reference(examples.samples_of(prompts, groups, settings))
        scored = Scored.by(self._scorers, judged(self._task, problems, prompts, groups))
        self.seconds["rollout_seconds"] += sampled - started
        self.seconds["reward_seconds"] += time.perf_counter() - sampled
        return scored

    def spares(self, spares_at: Callable[[int], list[Problem]]) -> Callable[[int], Scored]:
        """Further rounds, numbered from 1."""
        step, first = self._step, self._step.number * (self._settings.sampling_rounds - 1) - 1
        # The sampler folds its samples' numbers into a key, so these must not be those.
        key = jax.random.fold_in(step.key, 2**31)
        return lambda number: self.draw(spares_at(first + number), jax.random.fold_in(key, number))

    def _start_reference(self, samples: examples.Samples) -> None:
        """Where rewards cannot change which samples are trained, its pass overlaps the grading."""
        settings, reference = self._settings, self._step.reference
        is_fixed = settings.updates == settings.epochs == 1 and not settings.replaces_groups
        if reference and settings.kl_in_loss and is_fixed:
            # With no counted sample, the update runs on the first sample at weight 0.
            indices = np.argwhere(samples.counted).tolist() or [[0, 0]]
            trained = [samples.example(*index) for index in indices]
            self.reference_states = forward.start_states(reference, trained)
