"""A verifier's run: its generator, that one's labelled solutions, and the training."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from random import Random

import jax

from reasonjax.config import narrowed
from reasonjax.data.problem import Problem
from reasonjax.data.step_labels import LabelledSolution, distinct
from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Result, require_measurable
from reasonjax.evaluation.judge import check
from reasonjax.evaluation.seen import without_seen
from reasonjax.loop import Method, Run, Trained, display, open_run, stage, starting_model, train
from reasonjax.loop.verifier_settings import VerifierSettings
from reasonjax.methods.verifier import verifier
from reasonjax.model import Model, is_from_scratch, read_role, read_spec
from reasonjax.rollouts import Rollout, sample
from reasonjax.tasks.labelled import solutions_of
from reasonjax.tasks.load import load_evaluation, load_task
from reasonjax.tasks.overlap import separate
from reasonjax.tasks.settings import DataSettings
from reasonjax.tasks.task import Task, require_answers
from reasonjax.verifiers import heads, labelling, people
from reasonjax.warm_start import warm_start

type Solutions = list[LabelledSolution]
type Results = dict[str, Result]

_TRAINING, _ROLLOUTS, _HELD_OUT = range(3)  # random streams


@contextlib.contextmanager
def supervise(recipe: str, settings: VerifierSettings) -> Iterator["Supervision"]:
    """Read and check the data, and open the run. No model is loaded yet."""
    task = load_task(settings, hold_out=settings.eval_size, labelled=True)
    tests = {"": task}
    if settings.harder_data:
        harder = narrowed(settings, DataSettings, data=settings.harder_data, eval_data=None)
        tests[", harder"] = load_evaluation(harder)
        tests[""] = task = _apart_from(task, [tests[", harder"]])
    models = [settings.model, settings.generator or settings.model]
    for name in models:
        read_spec(name)
    if settings.labeller and (role := read_role(settings.labeller)) != "prm":
        raise UserError(f"--labeller {settings.labeller} must be a PRM; its role is {role!r}.")
    if settings.eval_size and settings.seen == "drop":
        tests = {name: without_seen(test, models) for name, test in tests.items()}
    longest = max(tests.values(), key=lambda test: test.max_tokens)
    settings = settings.resolved(longest, 2e-3 if is_from_scratch(settings.model) else 1e-5)
    tests = {
        name: replace(test, held_out=test.held_out[: settings.eval_size])
        for name, test in tests.items()
    }
    with open_run(recipe, settings, task) as run:
        supervision = Supervision(run, settings, tests)
        supervision.check()
        yield supervision


def _apart_from(task: Task, tests: Iterable[Task]) -> Task:
    held_out = [problem for test in tests for problem in test.held_out]
    train, notes = separate(task.train, held_out, similar=False)
    if not train:
        raise UserError(f"Every problem of {task.name} is also held out. Give other problems.")
    return replace(task, train=train, notes=(*task.notes, *notes))


@dataclass
class Supervision:
    run: Run
    settings: VerifierSettings
    tests: dict[str, Task]  # by what their results' names end in

    @property
    def task(self) -> Task:
        return self.tests[""]

    @property
    def from_file(self) -> bool:
        """Whether the training solutions are given, rather than sampled."""
        return bool(solutions_of(self.task.train[0]))

    @cached_property
    def label_source(self) -> str:
        if self.settings.labels != "auto":
            return self.settings.labels
        given = (solution for problem in self.task.train for solution in solutions_of(problem))
        if self.settings.labeller or any(set(one.labels) != {None} for one in given):
            return "prm" if self.settings.labeller else "file"
        return "checker" if self.task.check_steps else "rollouts"

    def check(self) -> None:
        """Refuse now what would otherwise fail after the sampling or the training."""
        settings = self.settings
        if self.label_source == "checker" and not self.task.check_steps:
            raise UserError(
                f"{settings.data} has no exact step checker. "
                "Use --labels rollouts, --labeller RUN or --labels people."
            )
        if not self.from_file and not self.problems:
            raise UserError(f"No problem in {settings.data} has an answer. Set --answer-column.")
        for test in self.tests.values():
            if test.held_out and not solutions_of(test.held_out[0]):
                require_measurable(test.held_out, settings.sampling(settings.temperature), 1)

    @cached_property
    def problems(self) -> list[Problem]:
        """The distinct training problems whose solutions are sampled."""
        known = {one.question: one for one in self.task.train if one.answer is not None}
        count = min(self.settings.problems, len(known))
        return Random(self.settings.seed).sample(list(known.values()), count)

    @cached_property
    def start(self) -> str:
        """Where verifiers start. A model that has learnt to solve learns sooner to judge."""
        settings = self.settings
        if settings.generator or self.from_file or not is_from_scratch(settings.model):
            return settings.model
        if not settings.sft_data:
            return warm_start(self.run, settings, self.task)
        settings = replace(settings, data=settings.sft_data, eval_data=None)
        imitated = load_task(settings, hold_out=settings.eval_size)
        return warm_start(self.run, settings, _apart_from(imitated, self.tests.values()))

    def model(self, name: str | None = None) -> Model:
        """A new copy of the verifiers' start, or of `name`, with any head that it has."""
        given = (solution for problem in self.task.train for solution in solutions_of(problem))
        texts = (f"{solution.problem.question}\n{solution.text}" for solution in given)
        corpus = texts if self.from_file else self.task
        return starting_model(self.settings, corpus, name or self.start, keep_heads=True)

    def generator(self) -> Model:
        model = self.settings.load_model(self.settings.generator or self.start)
        if model.role != "policy":
            raise UserError(f"{model.name} is a verifier. Give --generator, a model that solves.")
        return model

    def _sample(self) -> Solutions:
        """The generator's solutions, with their outcomes."""
        key = jax.random.fold_in(self._key(_TRAINING), 0)
        attempts = self._rollout(self.task, self.problems, self.settings.samples, key).attempts
        return [labelling.by_answer(attempt) for attempt in attempts]

    def keep(self, name: str, produce: Callable[[], Solutions]) -> Solutions:
        records = self.run.keep(name, lambda: [solution.record() for solution in produce()])
        return [LabelledSolution.from_record(record) for record in records]

    def solutions(self, *, steps: bool) -> Solutions:
        """What to train on, with labels on its `steps` or only on its outcomes."""
        by_steps = self.settings.outcome == "steps"
        needs_labels = (steps or by_steps) and self.label_source != "file"

        if self.from_file:
            found = self.given(self.task.train)
        else:  # kept before any labelling, which may take people days
            found = self.keep("samples", self._sample)
        if needs_labels:
            found = self.keep("solutions", partial(self.label, "solutions", found))
        if len(outcomes := {one.outcome for one in found} - {None}) == 1:
            kind = "right" if outcomes.pop() else "wrong"
            self.run.warn("outcomes", f"Every training solution is {kind}. A verifier needs both.")
        return [labelling.outcome_from_steps(one) for one in found] if by_steps else found

    def label(self, name: str, solutions: Solutions) -> Solutions:
        """Put labels on the steps. `name` is that of the files through which people give them."""
        settings, source = self.settings, self.label_source
        if source == "file":
            return solutions
        display.say(f"Labelling the steps of {len(solutions):,} solutions by {source}.")
        if source == "people":
            self.keep(f"{name}-to-label", lambda: distinct(solutions))
            asked = self.run.folder / f"data/{name}-to-label.jsonl"
            return people.by_people(solutions, asked, asked.with_name(f"{name}-labelled.jsonl"))
        if source == "prm":
            return labelling.by_prm(settings.load_model(settings.labeller or ""), solutions)
        if source == "checker" and self.task.check_steps:
            return labelling.by_checker(self.task.check_steps, solutions)
        remedy = "Rollouts need one. Add it, or use --labeller RUN or --labels people."
        require_answers([solution.problem for solution in solutions], remedy)
        return labelling.by_rollouts(
            self.generator(),
            self.task,
            solutions,
            settings.sampling(settings.temperature),
            rollouts=settings.rollouts,
            soft=source == "soft-rollouts",
            key=self._key(_ROLLOUTS),
        )

    def train(
        self,
        role: heads.Role,
        solutions: Solutions,
        measure: Callable[[Model], Results] = lambda model: {},
        *,
        stage_name: str | None = None,
    ) -> Trained:
        """Train a verifier with a head: the run's own, or that of one of its stages."""
        settings, model = self.settings, heads.with_head(self.model(), role)
        method: Method = replace(
            verifier(
                model,
                solutions,
                batch_size=settings.batch_size,
                seed=settings.seed,
                solving_weight=settings.solving_weight,
            ),
            measure=lambda model, when: measure(model) if when == "after" else {},
        )
        if stage_name:
            return stage(self.run, stage_name, settings, self.task, model, lambda _: method)
        return train(self.run, model, self.task, method)

    @cached_property
    def held_out(self) -> dict[str, Rollout]:
        """Each test's samples, drawn once for every verifier of the run."""
        return {
            suffix: self._rollout(test, test.held_out, self.settings.best_of, self._key(_HELD_OUT))
            for suffix, test in self.tests.items()
            if test.held_out and not solutions_of(test.held_out[0])
        }

    def given(self, problems: Sequence[Problem]) -> Solutions:
        """A file's solutions. Those that it gives no outcome are graded, if they can be."""
        solutions = [solution for problem in problems for solution in solutions_of(problem)]
        open_ = [
            at
            for at, one in enumerate(solutions)
            if one.outcome is None and one.finished and one.problem.answer
        ]
        verdicts = check(self.task, [(solutions[at].problem, solutions[at].text) for at in open_])
        for at, verdict in zip(open_, verdicts, strict=True):
            solutions[at] = replace(solutions[at], outcome=verdict.correct)
        return solutions

    def _rollout(
        self, task: Task, problems: Sequence[Problem], samples: int, key: jax.Array
    ) -> Rollout:
        generator, sampling = self.generator(), self.settings.sampling(self.settings.temperature)
        display.say(f"Sampling {samples} solutions of each of {len(problems):,} problems.")
        return sample(generator, task, problems, sampling, samples=samples, key=key)

    def _key(self, stream: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.settings.seed), stream)
