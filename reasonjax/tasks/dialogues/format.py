"""A dialogue as a record, and as a problem.

It has a `system` text and `turns`. Each turn is an input, under `user` or `observation`, with the
`target` that should follow it and a `reference`: other words for the same.
"""

from typing import Any

from reasonjax.actions.settings import ActionSettings
from reasonjax.actions.toolbox import Episode
from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.tasks.dialogues.services import World
from reasonjax.text.markers import END_ACTION

FORMAT = 1

type Turn = dict[str, Any]


def is_dialogue(fields: dict[str, Any]) -> bool:
    turns = fields.get("turns")
    return isinstance(turns, list) and any(isinstance(t, dict) and "target" in t for t in turns)


def to_problem(fields: dict[str, Any], origin: str) -> Problem:
    """Only one that was played against the simulated services has an answer: their final state."""
    if not is_dialogue(fields):
        raise UserError(f"{origin} is no dialogue: it needs `turns`, each with a `target`.")
    if isinstance(found := fields.get("format"), int) and found > FORMAT:
        raise UserError(f"{origin} has dialogue format {found}. Upgrade reasonjax.")
    turns = [_checked(turn, f"{origin}, turn {at}") for at, turn in enumerate(fields["turns"], 1)]
    calls = [False, *(turn["target"].rstrip().endswith(END_ACTION) for turn in turns)]
    for at, follows_call in enumerate(calls):
        if follows_call != (at < len(turns) and "observation" in turns[at]):
            raise UserError(
                f"{origin}, turn {min(at + 1, len(turns))}: an observation must follow each target "
                f"that ends in {END_ACTION}, and no other."
            )
    system = [{"role": "system", "content": str(fields["system"])}] if fields.get("system") else []
    prompt = [*system, {"role": "user", "content": turns[0]["user"]}]
    inputs = (turn.get("user", turn.get("observation")) for turn in turns)
    solution = "\n".join(f" {text}\n{t['target']}" for text, t in zip(inputs, turns, strict=True))
    goal, kind = (str(fields[key]) if fields.get(key) else None for key in ("goal", "kind"))
    return Problem(prompt, goal, solution, kind, origin, fields | {"turns": turns})


def _checked(turn: Any, origin: str) -> Turn:
    turn = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    inputs = [turn[role] for role in ("user", "observation") if role in turn]
    texts = [*inputs, turn.get("target"), turn.get("reference", "")]
    if len(inputs) != 1 or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{origin} needs a `target`, and either `user` or `observation`, as text.")
    return turn


def by_message(problem: Problem) -> list[list[Turn]]:
    """The turns that answer each of the user's messages."""
    groups: list[list[Turn]] = []
    for turn in problem.columns["turns"]:
        groups += [[]] if "user" in turn else []
        groups[-1].append(turn)
    return groups


def episode(problem: Problem, limits: ActionSettings) -> Episode:
    """The user's later messages are the recorded ones. Without services, so are observations."""
    groups = by_message(problem)
    messages = [turns[0]["user"] for turns in groups[1:]]
    if "goal" in problem.columns:
        world = World(problem.columns.get("substitutes") or {})
        return world.toolbox(limits).episode(messages, world.state)
    recorded = (turn["observation"] for turns in groups for turn in turns[1:])

    def act(segment: str) -> str:
        return next(recorded, "Error: no action is available.")

    return Episode(act, limits.most_calls, limits.observation_tokens, messages)
