"""Write a dialogue by playing it against the services, so its observations are their own."""

from random import Random
from typing import Any, NamedTuple

from reasonjax.actions.calls import Call, CallStyle, write_call
from reasonjax.actions.settings import ActionSettings
from reasonjax.tasks.dialogues.format import FORMAT
from reasonjax.tasks.dialogues.services import AMOUNTS, SERVICES, SYSTEM, Service, World
from reasonjax.tasks.generate import one_in_five
from reasonjax.text.markers import END_THINK, THINK

KINDS = ("plan", "exception", "cancellation", "distraction", "nested")

type Phrase = str | tuple[str, ...]  # or several ways to say one thing


class Job(NamedTuple):
    service: Service
    thing: str
    amount: str
    detail: str


def draw_job(random: Random, besides: Service | None = None) -> Job:
    service = random.choice([one for one in SERVICES if one != besides])
    return Job(service, *map(random.choice, (service.things, AMOUNTS, service.details)))


def is_held_out(job: Job) -> bool:
    return one_in_five(job.thing, job.amount)


def _may_follow(job: Job, other: Job) -> bool:
    """No training dialogue does a held-out job on the side."""
    return is_held_out(job) or not is_held_out(other)


def write_dialogue(kind: str, job: Job, random: Random, style: CallStyle) -> dict[str, Any]:
    """Its record. `goal` is the services' state once the targets have been played."""
    others = [one for one in job.service.things if _may_follow(job, job._replace(thing=one))]
    offered, preferred = random.sample([one for one in others if one != job.thing], 2)
    substitutes = {job.thing: offered} if kind == "exception" else {}
    writer = _Writer(World(substitutes), random, style)
    if kind == "exception":
        writer.replace(job, offered, preferred)
    elif kind == "cancellation":
        writer.cancel(job)
    else:
        writer.plan(job)
        if kind == "distraction":
            writer.distract(job, offered)
        if kind == "nested":
            drawn = iter(lambda: draw_job(random, job.service), None)
            writer.at_once(next(one for one in drawn if _may_follow(job, one)), "First")
            writer.say(_question(job))
        writer.finish(job)
    head = {"format": FORMAT, "generated": True, "kind": kind, "system": SYSTEM}
    return head | {
        "turns": writer.turns(),
        "substitutes": substitutes,
        "goal": writer.world.state(),
    }


def _question(job: Job) -> Phrase:
    return f" Which {job.service.parameters[2]}?", f" What {job.service.parameters[2]} is it?"


class _Writer:
    def __init__(self, world: World, random: Random, style: CallStyle) -> None:
        self.world, self._random, self._style = world, random, style
        self._act = world.toolbox(ActionSettings()).episode().act
        self._segments: list[tuple[str, str, list[list[str]]]] = []

    def turns(self) -> list[dict[str, Any]]:
        turns = []
        for role, text, wordings in self._segments:
            orders = [self._random.sample(ways, len(ways)) for ways in wordings]
            target, reference = ("".join(ways[at] for ways in orders) for at in (0, -1))
            turns.append(
                {role: text, "target": target, "reference": reference, "wordings": wordings}
            )
        return turns

    def hear(self, *messages: str) -> None:
        self._segments.append(("user", self._random.choice(messages), [[THINK]]))

    def say(self, *phrases: Phrase) -> None:
        self._segments[-1][2].extend(
            [one] if isinstance(one, str) else list(one) for one in phrases
        )

    def call(self, name: str, **arguments: str) -> str:
        text = write_call(Call(name, arguments), self._style)
        self.say(text)
        self._segments.append(("observation", observation := str(self._act(text)), []))
        return observation

    def ask(self, job: Job, opening: str, detail: str) -> None:
        """The user's request, and the fetching of its context."""
        asked = (one.format(**job._asdict()) for one in job.service.requests)
        self.hear(*(f"{opening} {request}{detail}." for request in asked))
        topic = job.service.topic
        self.say((f" I need the {topic} context.", f" Let me fetch the {topic} context."))
        self.call("Get thinking context", content=topic)

    def do(self, job: Job) -> None:
        self.call(job.service.do, **dict(zip(job.service.parameters, job[1:], strict=True)))

    def report(self, job: Job) -> None:
        done = f" {job.amount} {job.thing} for {job.detail}."
        self.say(
            (" It worked.", " That is done."), END_THINK, (f" Done:{done}", f" All set:{done}")
        )

    def attempt(self, job: Job, opening: str) -> None:
        self.ask(job, opening, f" for {job.detail}")
        self.say((" No plan is needed.", " I can do it now."))
        self.do(job)

    def at_once(self, job: Job, opening: str) -> None:
        self.attempt(job, opening)
        self.report(job)

    def plan(self, job: Job) -> None:
        self.ask(job, "Please", "")
        detail = job.service.parameters[2]
        self.say(
            (" Plan:\n1.", " Steps:\n1."),
            (f" Ask for the {detail}.", f" Find out the {detail}."),
            "\n2.",
            (f" Arrange {job.amount} {job.thing}.", f" See to {job.amount} {job.thing}."),
            "\n3.",
            (" Tell the user.", " Report back."),
            f"\n{END_THINK}",
            _question(job),
        )

    def finish(self, job: Job) -> None:
        self.hear(f"It is {job.detail}.", f"Make it {job.detail}.")
        self.say((" On with the plan.", " That settles the first step."))
        self.do(job)
        self.report(job)

    def distract(self, job: Job, other: str) -> None:
        aside = " That is an aside.", " The plan still waits."
        if self._random.random() < 0.5:
            self.hear(
                f"My friend likes the {other}.",
                f"I once had {self._random.choice(AMOUNTS)} {other}.",
            )
            self.say(aside, END_THINK, (" Noted.", " I see."), _question(job))
            return
        total = "+".join(self._random.choices(AMOUNTS, k=2))
        self.hear(f"What is {total}?")
        self.say(aside)
        result = self.call("Calculate", expression=total)
        self.say(END_THINK, (f" It is {result}.", f" That makes {result}."), _question(job))

    def replace(self, job: Job, offered: str, preferred: str) -> None:
        self.attempt(job, "Please")
        offer = f" Shall I try {offered}?", f" Would {offered} do?"
        self.say((" That failed.", " It did not work."), END_THINK, f" No {job.thing} now.", offer)
        if self._random.random() < 0.5:
            self.hear("Yes.", "That will do.")
            job = job._replace(thing=offered)
        else:
            self.hear(f"No, use {preferred}.")
            job = job._replace(thing=preferred)
        self.say((" I try again.", " Once more."))
        self.do(job)
        self.report(job)

    def cancel(self, job: Job) -> None:
        self.at_once(job, "Please")
        self.hear("Cancel that.", "Never mind, undo it.")
        self.say((" I must undo it.", " The user cancels."))
        self.call(job.service.undo, **{job.service.parameters[0]: job.thing})
        self.say(END_THINK, (f" I cancelled the {job.thing}.", f" No more {job.thing}."))
