"""Simulated services. Each keeps records, so what a dialogue achieved can be checked."""

import dataclasses
import functools
import json
from dataclasses import dataclass

from reasonjax.actions.action import Action, ActionError
from reasonjax.actions.contexts import Context, Library
from reasonjax.actions.local import CALCULATE
from reasonjax.actions.settings import ActionSettings
from reasonjax.actions.toolbox import Toolbox

SYSTEM = """Fetch a context before you use its actions.
Get thinking context: content
Calculate: expression"""
AMOUNTS = tuple("123456789")


@dataclass(frozen=True)
class Service:
    topic: str
    do: str  # the action that adds a record
    undo: str  # and the one that cancels it
    parameters: tuple[str, str, str]  # a thing, an amount, and a detail that the user may leave out
    things: tuple[str, ...]
    details: tuple[str, ...]
    requests: tuple[str, ...]  # ways to ask for it

    @property
    def guide(self) -> str:
        """Its local context."""
        return f"{self.do}: {' '.join(self.parameters)}\n{self.undo}: {self.parameters[0]}"


def _service(
    topic: str, actions: str, parameters: str, things: str, details: str, *requests: str
) -> Service:
    (do, undo), (thing, amount, detail) = actions.split(", "), parameters.split()
    return Service(
        topic,
        do,
        undo,
        (thing, amount, detail),
        tuple(things.split()),
        tuple(details.split()),
        requests,
    )


SERVICES = (
    _service(
        "food",
        "Order food, Cancel food",
        "dish count street",
        "pizza salad soup sushi curry noodles tacos pasta",
        "Elm Oak Pine Maple Cedar Birch",
        "order {amount} {thing}",
        "bring me {amount} {thing}",
    ),
    _service(
        "shopping",
        "Buy goods, Return goods",
        "item count colour",
        "socks shirts hats mugs pens towels bags belts",
        "red blue green black white grey",
        "buy {amount} {thing}",
        "get me {amount} {thing}",
    ),
    _service(
        "devices",
        "Set device, Reset device",
        "device level room",
        "lamp fan heater speaker blind radio cooler screen",
        "kitchen hall study garage attic porch",
        "set the {thing} to {amount}",
        "turn the {thing} to {amount}",
    ),
    _service(
        "support",
        "Refund product, Withdraw refund",
        "product dollars account",
        "cable charger mouse kettle printer camera router drill",
        "card wallet bank voucher savings credit",
        "refund {amount} dollars on the {thing}",
        "repay {amount} dollars on the {thing}",
    ),
)


class World:
    """The services, as one conversation finds them. `substitutes` names what is unavailable."""

    def __init__(self, substitutes: dict[str, str]) -> None:
        self._substitutes = substitutes
        self._records: list[list[str]] = []

    def state(self) -> str:
        return json.dumps(sorted(self._records))

    def toolbox(self, limits: ActionSettings) -> Toolbox:
        contexts = [Context(one.guide, self._actions(one), one.topic) for one in SERVICES]
        return Toolbox(built_in=[CALCULATE], library=_library().over(contexts), limits=limits)

    def do(self, service: Service, arguments: dict[str, str]) -> str:
        thing, amount, detail = _checked(service, arguments, 3)
        if thing in self._substitutes:
            raise ActionError(f"{thing} is unavailable. Try {self._substitutes[thing]}.")
        self._records.append([service.topic, thing, amount, detail, "active"])
        return "Done."

    def undo(self, service: Service, arguments: dict[str, str]) -> str:
        (thing,) = _checked(service, arguments, 1)
        for record in self._records:
            if record[1] == thing and record[-1] == "active":
                record[-1] = "cancelled"
                return "Cancelled."
        raise ActionError("there is no such record.")

    def _actions(self, service: Service) -> list[Action]:
        action = Action(service.do, "", {}, run=functools.partial(self.do, service), pace="instant")
        undo = functools.partial(self.undo, service)
        return [action, dataclasses.replace(action, name=service.undo, run=undo)]


@functools.cache
def _library() -> Library:
    return Library([Context(one.guide, (), one.topic) for one in SERVICES])


def _checked(service: Service, arguments: dict[str, str], count: int) -> list[str]:
    names = service.parameters[:count]
    if set(arguments) != set(names):
        raise ActionError(f"give {' '.join(names)}.")
    for name, allowed in zip(names, (service.things, AMOUNTS, service.details), strict=False):
        if arguments[name] not in allowed:
            raise ActionError(f"there is no such {name}.")
    return [arguments[name] for name in names]
