"""Beam search over steps, with or without lookahead (Snell et al. 2024)."""

import itertools
import math
from collections.abc import Sequence

from reasonjax.search.grow import Grower
from reasonjax.search.select import answers_of, pick
from reasonjax.search.tree import Node, Tree


def beam(
    grower: Grower, trees: Sequence[Tree], samples: int, branching: int, lookahead: int = 0
) -> list[Node]:
    """Each tree's solution. A round samples N steps, and keeps the best N / M of them.

    A finished solution keeps its place for as long as its score earns it. At the end, all that
    ever finished have a weighted vote.
    """
    width = math.ceil(samples / branching)
    beams = {tree: [tree.root] * width for tree in trees}
    while parents := [
        node
        for kept in beams.values()
        for node in itertools.islice(itertools.cycle(kept), samples)
        if not node.finished
    ]:
        children = grower.expand(parents)
        ranked = {
            tree: [(node.score, node) for node in kept if node.finished]
            for tree, kept in beams.items()
        }
        for child, score in zip(children, grower.look_ahead(children, lookahead), strict=True):
            ranked[child.tree].append((score, child))
        beams = {
            tree: [node for _, node in sorted(own, key=lambda pair: -pair[0])[:width]]
            for tree, own in ranked.items()
        }
    return [_vote(tree.leaves) for tree in trees]


def _vote(leaves: list[Node]) -> Node:
    answers = answers_of([leaf.attempt for leaf in leaves if leaf.attempt])
    return leaves[pick("weighted", answers, [leaf.score for leaf in leaves])]
