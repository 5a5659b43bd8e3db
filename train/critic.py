"""Train a critic that quotes a solution's faulty step: by imitation, and then by GRPO."""

from dataclasses import dataclass, replace
from typing import Literal

import jax

from reasonjax.config import narrowed, require_at_least
from reasonjax.errors import UserError
from reasonjax.loop import Method, Trained, stage, train
from reasonjax.loop.verifier_settings import VerifierSettings
from reasonjax.loop.watch import watch_verifiers
from reasonjax.methods.critic import critique_task, graded_critiques
from reasonjax.methods.genrm import genrm
from reasonjax.methods.grpo import GrpoSettings, grpo
from reasonjax.methods.sft import SftSettings, sft
from reasonjax.model import Model, is_from_scratch
from reasonjax.rewards import load_scorers, thresholds
from reasonjax.supervision import Results, Solutions, Supervision, supervise
from reasonjax.tasks.labelled import solutions_of
from reasonjax.tasks.task import Task
from reasonjax.verifiers import critic_trials, labelling
from reasonjax.verifiers.critic import as_critic, critique_problem
from reasonjax.verifiers.force_sampling import Beam
from reasonjax.verifiers.generative import Reading, as_genrm
from reasonjax.verifiers.load import load_scorer
from reasonjax.verifiers.requests import reply_limit


@dataclass(frozen=True, kw_only=True)
class CriticSettings(VerifierSettings, GrpoSettings):
    """--steps and --learning-rate are GRPO's."""

    steps: int = 200
    prompts_per_step: int = 16
    group_size: int = 4
    best_of: int = 4
    """Drafts of each held-out problem, to criticise and to revise."""
    imitation_steps: int = 1000
    """Steps of SFT on critiques that a program writes from the step labels."""
    imitation_learning_rate: float | None = None
    """Of that stage, and of the ranker's. By default, ten times --learning-rate."""
    critique_tokens: int | None = None
    """The limit on a critique. By default the longest in training, within a quarter of the
    context."""
    ranker_steps: int = 300
    """Steps to train a reward model of critiques, which guides the search; 0 skips both."""
    rl_reward: Literal["labels", "ranker"] = "labels"
    """Without --reward, what GRPO follows: the step labels, or that reward model."""
    beam_samples: int = 4
    """Continuations of each kept critique, in each round of the search."""
    beam_width: int = 2
    """Critiques that a round keeps."""
    beam_rounds: int = 4
    """Rounds, and so the most highlights that are forced."""
    length_modifier: float = 0.0
    """Added to the ranker's score, from 0 to 1, for each step that a critique quotes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, imitation_steps=1, imitation_learning_rate=0, critique_tokens=1)
        require_at_least(self, ranker_steps=0, length_modifier=-1)
        require_at_least(self, beam_samples=1, beam_width=1, beam_rounds=1)
        if self.rl_reward == "ranker" and (self.reward or not self.ranker_steps):
            raise UserError("--rl-reward ranker needs --ranker-steps above 0, and no --reward.")
        if self.think_budget is not None or self.think_minimum or self.offers_actions:
            raise UserError(
                "A critic has no thought to limit, and calls no actions. Drop that flag."
            )
        if self.harder_data:
            raise UserError("A critic has one test. Give --eval-data instead of --harder-data.")


def main(settings: CriticSettings) -> Trained:
    scorers = load_scorers(settings.reward, settings.load_model, settings.reduction)
    settings = settings.resolved(None, 1e-4 if is_from_scratch(settings.model) else 1e-6)
    with supervise("critic", settings) as work:
        sources = {data.partition(":")[0] for data in (settings.data, settings.eval_data) if data}
        if work.label_source == "checker" and len(sources) > 1:
            raise UserError("The task's checker cannot label --eval-data. Use --labels rollouts.")
        critiques, imitator = _imitate(work, settings)
        ranker = _rank(work, settings, critiques, imitator) if settings.ranker_steps else None
        if ranker and settings.rl_reward == "ranker":
            scorers = load_scorers([ranker], settings.load_model)
        critic = as_critic(work.model(imitator), critiques.max_tokens)
        rl = narrowed(settings, GrpoSettings, max_tokens=critiques.max_tokens, stop=())
        method = grpo(
            critic, critiques, scorers, rl, watch_verifiers(work.run, thresholds(scorers))
        )

        def controls(critic: Model) -> Results:
            return _searched(settings, critic, critiques, ranker) | _revised(work, critic)

        method = replace(_measured(work, method, critiques), controls=controls)
        return train(work.run, critic, work.task, method)


def _imitate(work: Supervision, settings: CriticSettings) -> tuple[Task, str]:
    """The task of writing critiques, and the folder of a critic that has imitated a program's."""
    solutions, critic = work.solutions(steps=True), as_critic(work.model(), 0)
    written = [text for one in solutions if (text := critique_problem(one).solution)]
    critic = as_critic(critic, settings.critique_tokens or reply_limit(critic, written))
    critiques = critique_task(critic, solutions, _held_out(work), settings.seed)
    imitation = _stage_settings(settings, settings.imitation_steps)
    method = sft(critic, critiques, imitation)
    method = replace(method, measure=lambda model, when: {}, notes=critiques.notes)
    return critiques, stage(
        work.run, "critic", imitation, work.task, critic, lambda _: method
    ).folder


def _rank(work: Supervision, settings: CriticSettings, critiques: Task, critic: str) -> str:
    """The folder of a Yes/No verifier of critiques. It starts from the critic."""
    count = settings.ranker_steps * settings.batch_size // 4  # one epoch's worth
    problems, key = critiques.train[:count], jax.random.key(settings.seed)
    graded = work.keep(
        "critiques", lambda: graded_critiques(settings.load_model(critic), critiques, problems, key)
    )
    ranker = as_genrm(work.model(critic), Reading())
    method = genrm(
        ranker, graded, batch_size=settings.batch_size, seed=settings.seed, solving_weight=0
    )
    ranking = _stage_settings(settings, settings.ranker_steps)
    return stage(work.run, "ranker", ranking, work.task, ranker, lambda _: method).folder


def _stage_settings(settings: CriticSettings, steps: int) -> SftSettings:
    rate = settings.imitation_learning_rate or 10 * (settings.learning_rate or 0)
    return narrowed(settings, SftSettings, steps=steps, learning_rate=rate, problems=None)


def _held_out(work: Supervision) -> Solutions:
    if not work.held_out:
        return [one for problem in work.task.held_out for one in solutions_of(problem)]
    drafts = [labelling.by_answer(attempt) for attempt in work.held_out[""].attempts]
    return work.keep("held-out", lambda: work.label("held-out", drafts))


def _measured(work: Supervision, method: Method, critiques: Task) -> Method:
    def measure(critic: Model, when: str) -> Results:
        if not critiques.held_out:
            work.run.warn("test", "The held-out solutions are all sound, or all faulty.")
            return {}
        trial = critic_trials.greedy_trial(critic, critiques)
        work.run.log(work.run.checkpoints.step or 0, when, trial.records(), None)
        return {when: trial.result()}

    return replace(method, measure=measure)


def _searched(
    settings: CriticSettings, critic: Model, critiques: Task, ranker: str | None
) -> Results:
    if not ranker:
        return {}
    beam = Beam(settings.beam_samples, settings.beam_width, settings.beam_rounds)
    scorer, key = load_scorer(settings.load_model(ranker)), jax.random.key(settings.seed)
    found = critic_trials.search_trial(
        critic, critiques, scorer, beam, settings.length_modifier, key
    )
    return {"after, beam search": found}


def _revised(work: Supervision, critic: Model) -> Results:
    if not work.held_out:  # a file's solutions have no generator to go back to
        return {}
    settings = work.settings
    sampling, key = settings.sampling(settings.temperature), jax.random.key(settings.seed)
    drafts = work.held_out[""]
    return critic_trials.revision_trial(critic, work.generator(), work.task, drafts, sampling, key)
