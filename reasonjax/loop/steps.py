"""Train: evaluate, then collect, pack and update at each step, then evaluate again."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from reasonjax.errors import UserError
from reasonjax.evaluation.seen import without_seen
from reasonjax.kernels.check import require_working_kernels
from reasonjax.loop import display, held_out
from reasonjax.loop.method import Experience, Method, Step
from reasonjax.loop.run import Run
from reasonjax.loop.settings import RunSettings
from reasonjax.loop.state import resume, to_trees
from reasonjax.loop.stopping import STOPPED_STATUS, stop_requests
from reasonjax.memory import require_batch_fits, require_weights_fit
from reasonjax.model import Model
from reasonjax.nn.params import frozen_copy
from reasonjax.progress import COMPILE_EVENT
from reasonjax.sampler.stats import collect_engine_stats
from reasonjax.sharding import hosts
from reasonjax.tasks.task import Task
from reasonjax.update import State, initial_state, update

_MOST_SKIPPED = 10  # steps in a row
_SKIPPED = "the loss or gradient is not finite, so the weights stay as they were."


@dataclass(frozen=True)
class Trained:
    model: Model
    folder: str
    results: dict[str, Any]  # as in summary.json
    examples: dict[str, Any]  # the first held-out problem, as answered before and after

    def show(self) -> None:
        display.show_ending(self.folder, self.model.role, self.results, self.examples)


def train(run: Run, model: Model, task: Task | None, method: Method) -> Trained:
    """Run to the last step, from the folder's checkpoint if it has one.

    Training reuses the memory of `model`'s weights: use the returned model from then on.
    """
    settings = run.settings
    if task and settings.eval_size and settings.seen == "drop":
        task = without_seen(task, [settings.model])
    require_weights_fit(model.name, model.params.spec, 1 if model.params.lora else 4)
    run.begin(model)
    model = dataclasses.replace(model, step_limits=settings.compute_step_limits(model, task))
    if jax.default_backend() != "cpu":
        hosts.together(lambda: require_working_kernels(settings.kernels))
    for note in (*(task.notes if task and "/" not in run.recipe else ()), *method.notes):
        display.say(note)
    state = initial_state(
        model.params,
        model.mesh,
        with_reference=method.needs_reference,
        refreshed=method.reference_every > 0,
    )
    with stop_requests() as stop_requested:
        if run.checkpoints.step is None:
            notes = held_out.measure(run, model, task, method, "before")
        else:
            display.say(f"Resuming {run.folder} after step {run.checkpoints.step}.")
            state, notes = resume(state, run.folder / "checkpoints", run.checkpoints.step)
        state = _steps(run, model, state, method, notes, stop_requested)
        model = dataclasses.replace(model, params=state.params)
        results, examples = held_out.conclude(run, model, task, method, notes)
        if stop_requested():  # or a recipe would go on to its next stage
            _stop(run)
    run.report()
    return Trained(model, str(run.folder), results, examples)


def _stop(run: Run) -> NoReturn:
    run.checkpoints.wait()
    run.report()
    display.say(
        f"Stopped after step {run.checkpoints.step}. The same command resumes {run.folder}."
    )
    raise SystemExit(STOPPED_STATUS)


def _steps(
    run: Run,
    model: Model,
    state: State,
    method: Method,
    notes: dict[str, Any],
    stop_requested: Callable[[], bool],
) -> State:
    settings, step, skipped = run.settings, run.checkpoints.step or 0, 0
    with display.progress(step, settings.steps) as advance:
        while step < settings.steps:
            if stop_requested():
                run.save(step, to_trees(state), notes)
                _stop(run)
            started, model = time.perf_counter(), dataclasses.replace(model, params=state.params)
            if method.has_learnt_enough(model, step):
                break
            state = _with_fresh_reference(model, state, method, step)
            try:
                _require_finite(skipped)
                with _record_compilations() as compilations:
                    state, done = _advance(model, state, method, settings, step)
            except UserError as error:
                run.save(step, to_trees(state), notes)
                raise UserError(f"{error}\nStep {step} is saved in {run.folder}.") from error
            seconds = (time.perf_counter() - started) / len(done)
            for experience in done:
                speed = experience.metrics["tokens"] / seconds
                metrics = experience.metrics | {"step_seconds": seconds, "tokens_per_second": speed}
                metrics["compile_count"] = len(compilations) if experience is done[0] else 0
                step, skipped = step + 1, skipped + 1 if metrics["skipped"] else 0
                run.log(step, "train", experience.samples[: settings.logged_samples], metrics)
                advance(step, metrics, _SKIPPED if skipped else experience.warning)
            if settings.checkpoint_every and step % settings.checkpoint_every == 0:
                run.save(step, to_trees(state), notes)
        run.save(step, to_trees(state), notes)
    return state


@contextlib.contextmanager
def _record_compilations() -> Iterator[list[float]]:
    """Yield a list that receives the seconds of each XLA compilation, from any thread."""
    durations: list[float] = []

    def record_event(event: str, duration_secs: float, **_: str | int) -> None:
        if event == COMPILE_EVENT:
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def _with_fresh_reference(model: Model, state: State, method: Method, step: int) -> State:
    if not state.reference or not method.reference_every or step % method.reference_every:
        return state
    with jax.set_mesh(model.mesh):
        return state._replace(reference=frozen_copy(state.params))


def _require_finite(skipped: int) -> None:
    if skipped >= _MOST_SKIPPED:
        raise UserError(
            f"The loss or gradient was not finite {skipped} steps in a row. "
            "Lower --learning-rate, or try --dtype float32."
        )


def _advance(
    model: Model, state: State, method: Method, settings: RunSettings, first: int
) -> tuple[State, list[Experience]]:
    """One step or, if they are compiled, all up to the next at which the host has work."""
    reference = dataclasses.replace(model, params=state.reference) if state.reference else None

    def step(number: int) -> Step:
        key = jax.random.fold_in(jax.random.key(settings.seed), number)
        return Step(number, key, model, reference)

    if method.compiled:
        periods = method.compiled.most, settings.checkpoint_every, method.reference_every
        end = min(settings.steps, *((first // every + 1) * every for every in periods if every))
        return method.compiled.advance(state, [step(number) for number in range(first, end)])
    with collect_engine_stats() as engine_stats:
        experience = method.collect(step(first))
    state, metrics = learn(model, state, method, experience, settings, first)
    if engine_stats.decode_steps > 0:
        metrics["slot_utilization"] = engine_stats.slot_utilization
    return state, [Experience([], metrics, experience.samples, experience.warning)]


def learn(
    model: Model,
    state: State,
    method: Method,
    experience: Experience,
    settings: RunSettings,
    step: int,
) -> tuple[State, dict[str, float]]:
    """Make a step's updates."""
    started, rate = time.perf_counter(), experience.learning_rate
    rate = settings.rate_at(step) if rate is None else rate
    if experience.restart_from:
        fresh = initial_state(experience.restart_from, model.mesh, with_reference=False)
        state = fresh._replace(reference=state.reference)
    each: list[dict[str, float]] = []
    for examples in experience.updates:
        batches = model.pack(examples)
        require_batch_fits(model.params, max(batches, key=lambda batch: batch.rows.tokens.size))
        if experience.reference_states and not each:
            pairs = zip(batches, experience.reference_states, strict=True)
            batches = [batch._replace(reference_states=states) for batch, states in pairs]
        shapes = model.get_shapes_to_compile(batches[0])
        state, metrics = update(
            state, batches, method.loss, settings.optimiser, rate, model.mesh, shapes
        )
        each.append(metrics)
    timing = {"learning_rate": rate, "update_seconds": time.perf_counter() - started}
    return state, _combined(each) | experience.metrics | timing


def _combined(updates: list[dict[str, float]]) -> dict[str, float]:
    def combine(name: str, values: list[float]) -> float:
        if name == "skipped" or name.endswith("_max"):
            return max(values)
        return sum(values) / (1 if name == "tokens" else len(values))

    if not updates:
        return {"loss": 0.0, "tokens": 0, "skipped": 0}
    return {name: combine(name, [one[name] for one in updates]) for name in updates[0]}
