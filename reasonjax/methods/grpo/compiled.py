"""The host's side of compiled steps: whether they apply, their inputs, and their logs."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from reasonjax.batch import bucket
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.loop import Experience, Step
from reasonjax.loop.method import CompiledSteps
from reasonjax.loop.watch import Watch
from reasonjax.methods.grpo.program import Fixed, Given, Outcome, create_rollout, run_steps
from reasonjax.methods.grpo.report import NO_SIGNAL, report
from reasonjax.methods.grpo.settings import GrpoSettings
from reasonjax.model import Model
from reasonjax.rewards.on_device import device_reward
from reasonjax.rewards.scored import Scored
from reasonjax.rollouts import judged
from reasonjax.sampler import encode_prompts
from reasonjax.sampler.engine import get_request_seed
from reasonjax.sampler.stops import automaton, build_completion
from reasonjax.scorers import Score, Scorer, correct
from reasonjax.sharding import hosts
from reasonjax.sharding.axes import shards
from reasonjax.tasks.task import Task
from reasonjax.text.markers import THINK
from reasonjax.update import State

# Past this many sampled tokens in a group, padding costs more than the host's turn does.
_LONGEST_ROW = 1024


def compiled_steps(
    model: Model,
    task: Task,
    scorers: dict[str, Scorer],
    problems_at: Callable[[int], list[Problem]],
    settings: GrpoSettings,
    watch: Watch | None,
) -> CompiledSteps | None:
    """None where the host is to drive each step."""
    sampling = settings.sampling(settings.temperature)
    is_short = settings.group_size * sampling.max_tokens <= _LONGEST_ROW
    pays = jax.default_backend() != "cpu" and is_short and model.mesh == model.rollout_mesh
    if settings.on_device == "off" or (settings.on_device == "auto" and not pays):
        return None
    wanted = scorers | ({"correct": correct} if settings.combine == "outrank" else {})
    rewards = {name: device_reward(scorer, model, task) for name, scorer in wanted.items()}
    on_host = [f"the reward {name} needs the host" for name, one in rewards.items() if not one]
    if obstacles := on_host + _obstacles(model, task, settings):
        if settings.on_device == "on":
            raise UserError(f"Steps cannot be one program: {obstacles[0]}. Drop --on-device on.")
        return None
    table = hosts.place(automaton(model.tokenizer, ()), model.mesh)

    def advance(state: State, steps: Sequence[Step]) -> tuple[State, list[Experience]]:
        problems = [problems_at(step.number) for step in steps]
        prompts = [encode_prompts(model, some, sampling.max_tokens) for some in problems]
        given = _given(model, steps, problems, prompts, settings)
        frozen = state.params.with_trainable(dict.fromkeys(state.params.trainable))
        own = [reward for name in scorers if (reward := rewards[name])]
        fixed = Fixed(frozen, state.reference, own, rewards.get("correct"), table)
        with jax.set_mesh(model.mesh), model.params.compute.precision():
            (trainable, moments), outcomes = run_steps(
                (state.params.trainable, state.moments),
                fixed,
                given,
                hosts.place(np.array(len(steps), np.int32), model.mesh),
                names=tuple(scorers),
                settings=dataclasses.replace(settings, out=None, seed=0),  # to share the program
            )
        outcomes = jax.tree.map(hosts.fetch, outcomes)
        each = (jax.tree.map(lambda all_, at=at: all_[at], outcomes) for at in range(len(steps)))
        logs = list(map(logged, steps, problems, prompts, each))
        return State(frozen.with_trainable(trainable), moments, state.reference), logs

    def logged(
        step: Step, problems: list[Problem], prompts: list[list[int]], outcome: Outcome
    ) -> Experience:
        groups = [
            [
                build_completion(
                    model.tokenizer, tokens[:length], logprobs[:length], state, sampling
                )
                for state, length, tokens, logprobs in zip(*group, strict=True)
            ]
            for group in zip(*(field.tolist() for field in outcome.samples), strict=True)
        ]
        scores = {
            name: [list(map(Score, group)) for group in values.tolist()]
            for name, values in zip(scorers, outcome.rewards, strict=True)
        }
        scored = Scored(judged(task, problems, prompts, groups), scores)
        metrics, records = report(step, scored, outcome.metrics, settings, watch)
        metrics["learning_rate"] = settings.rate_at(step.number)
        warning = None if metrics["informative_groups"] else NO_SIGNAL
        return Experience([], metrics, records, warning)

    return CompiledSteps(advance, settings.steps_per_dispatch)


def _obstacles(model: Model, task: Task, settings: GrpoSettings) -> list[str]:
    with jax.set_mesh(model.mesh):
        rows, length = shards("rows"), shards("length")
    found = {
        "the host replaces groups": settings.replaces_groups,
        "a step has several updates": settings.updates * settings.epochs > 1,
        "the host finds the steps of a solution": settings.supervision != "outcome",
        "the host takes the KL off the reward": settings.kl and not settings.kl_in_loss,
        "the host cuts text at --stop": settings.stop,
        "the host finds a thought's end": any(map(model.tokenizer.has_token, (THINK, "<think>"))),
        "the host closes thoughts": settings.sampling(0).thought_limit is not None,
        "the host runs actions": task.episode,
        f"--prompts-per-step is no multiple of {rows}": settings.prompts_per_step % rows,
        f"--group-size is no multiple of {length}": settings.group_size % length,
    }
    return [obstacle for obstacle, applies in found.items() if applies]


def _given(
    model: Model,
    steps: Sequence[Step],
    problems: list[list[Problem]],
    prompts: list[list[list[int]]],
    settings: GrpoSettings,
) -> Given:
    """Stacked by step, and padded to a whole dispatch, so that a short one compiles nothing."""
    with jax.set_mesh(model.mesh):
        padded_prompts = _padded(prompts, 16 * shards("length"), 0)
        rollout = create_rollout(model.params, padded_prompts.shape[1:], settings)
    plans = map(rollout.build_plan, prompts, (get_request_seed(step.key) for step in steps))
    answers = [[list((one.answer or "").encode()) for one in some] for some in problems]
    given = Given(
        padded_prompts,
        np.array([list(map(len, some)) for some in prompts], np.int32),
        _padded(answers, 16, -1),
        jax.tree.map(lambda *arrays: np.stack(arrays), *plans),
        np.array([settings.rate_at(step.number) for step in steps], np.float32),
    )
    order = np.arange(settings.steps_per_dispatch) % len(steps)
    return jax.tree.map(lambda array: hosts.place(array[order], model.mesh), given)


def _padded(steps: list[list[list[int]]], unit: int, filler: int) -> np.ndarray:
    size = bucket(max(len(one) for some in steps for one in some), unit)
    rows = [[one + [filler] * (size - len(one)) for one in some] for some in steps]
    return np.array(rows, np.int32)
