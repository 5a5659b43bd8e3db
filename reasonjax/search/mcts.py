"""Monte Carlo tree search over steps, with a verifier's score as a leaf's value.

Before each move there are N / M simulations of M steps each, so it samples as much as a beam does.
There is no opponent, so values are backed up as they are.
"""

import math
from collections.abc import Callable, Sequence

from reasonjax.search.grow import Grower
from reasonjax.search.tree import Node, Tree

# (a child's mean value, its visits, its parent's visits, its prior) -> how much it deserves another
type Selection = Callable[[float, int, int, float], float]


def uct(mean: float, visits: int, parent: int, prior: float) -> float:
    """Q + sqrt(2) * sqrt(log T / n)"""
    return mean + math.sqrt(2 * math.log(parent) / visits)


def puct(mean: float, visits: int, parent: int, prior: float) -> float:
    """Q + P * sqrt(T) / (1 + n) * (1.25 + log((T + 19653) / 19652)), as in MuZero."""
    weight = 1.25 + math.log((parent + 19653) / 19652)
    return mean + prior * math.sqrt(parent) / (1 + visits) * weight


def mcts(
    grower: Grower, trees: Sequence[Tree], samples: int, branching: int, selection: Selection
) -> list[Node]:
    """Each tree's solution: the end of the path of most visited steps."""
    places = [tree.root for tree in trees]
    while going := [node for node in places if not node.finished]:
        for first in range(0, samples, branching):
            paths = [_descend(node, selection) for node in going]
            _simulate(grower, paths, min(branching, samples - first))
        places = [node if node.finished else _most_visited(node) for node in places]
    return places


def _descend(node: Node, selection: Selection) -> list[Node]:
    """To a finished solution, or to a node that needs more steps.

    That includes one whose every step lost half its score. Were its first few samples the only
    ones, a search would often be left with nothing but wrong steps, and fall below greedy decoding.
    """
    path = [node]
    while children := list(node.children.values()):
        if max(child.score for child in children) < node.score / 2:
            break
        visits, drawn = node.visits, _tries(node)
        merits = [
            selection(c.total / c.visits, c.visits, visits, c.count / drawn) for c in children
        ]
        path.append(node := children[merits.index(max(merits))])
    return path


def _simulate(grower: Grower, paths: list[list[Node]], steps: int) -> None:
    """A path that is already finished spends its steps where it has had the fewest tries."""
    leaves = [path[-1] for path in paths]
    widened = (min(path[:-1], key=_tries) if path[-1].finished else path[-1] for path in paths)
    parents = [node for node in widened for _ in range(steps)]
    for child in grower.expand(parents):
        if not child.visits:
            child.visits, child.total = 1, child.score
    for leaf in leaves:
        value = max((child.score for child in leaf.children.values()), default=leaf.score)
        for node in leaf.path():
            node.visits, node.total = node.visits + 1, node.total + value


def _tries(node: Node) -> int:
    return sum(child.count for child in node.children.values())


def _most_visited(node: Node) -> Node:
    return max(node.children.values(), key=lambda child: (child.visits, child.total))
