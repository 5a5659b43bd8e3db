"""A problem's tree of steps. A node is a solution so far, and equal siblings are one node."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from reasonjax.data.problem import Problem
from reasonjax.scorers import Attempt, Score

_MOST_DRAWN, _MOST_SIBLINGS = 300, 8  # nodes in a report


@dataclass(eq=False)
class Node:
    tree: "Tree"
    parent: "Node | None" = None
    tokens: tuple[int, ...] = ()  # after the prompt
    attempt: Attempt | None = None  # None at the root
    finished: bool = False
    score: float = 1.0
    count: int = 0  # how often it was sampled
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    visits: int = 0  # in MCTS, and the sum of their values
    total: float = 0.0

    def path(self) -> Iterator["Node"]:
        """Itself, and then each ancestor."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    @property
    def text(self) -> str:
        return self.attempt.completion.text if self.attempt else ""


class Tree:
    def __init__(self, number: int, problem: Problem, prompt: list[int]) -> None:
        self.number, self.problem, self.prompt = number, problem, tuple(prompt)
        self.root = Node(self)
        self.leaves: list[Node] = []  # each finished solution, as often as it was sampled
        self.scored: list[tuple[Attempt, Score]] = []
        self.draws = self.generated = 0

    def drawing(self, chosen: Node) -> list[dict[str, Any]]:
        """Its steps in pre-order. The path to `chosen` is whole; others may be left out."""
        path, stack = set(chosen.path()), [(self.root, -1)]
        rows: list[dict[str, Any]] = []
        while stack:
            node, depth = stack.pop()
            if node.parent and (node in path or len(rows) < _MOST_DRAWN):
                step = node.text[len(node.parent.text) :].strip("\n")
                row = {"depth": depth, "step": step, "score": node.score, "count": node.count}
                row |= {"visits": node.visits, "chosen": node in path}
                verdict = node.attempt and node.attempt.verdict
                rows.append(row | {"category": verdict.category if verdict else None})
            ranked = sorted(node.children.values(), key=lambda one: (one in path, one.score))
            stack += [(child, depth + 1) for child in ranked[-_MOST_SIBLINGS:]]
        return rows
