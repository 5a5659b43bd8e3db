"""Each strategy by its name."""

import itertools
from collections.abc import Sequence

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.settings import BY_STEP, Strategy
from reasonjax.rollouts import sample
from reasonjax.sampler import encode_prompts
from reasonjax.search import mcts
from reasonjax.search.beam import beam
from reasonjax.search.grow import Grower
from reasonjax.search.revise import revise
from reasonjax.search.searcher import Found, Searcher
from reasonjax.search.select import select
from reasonjax.search.tree import Tree

_STEPS_AT_ONCE = 128  # on a device; the fewer trees grow together, the longer their caches last
_FEWEST_STEPS = 2048


def search(
    searcher: Searcher, problems: Sequence[Problem], strategy: Strategy, samples: int
) -> list[Found]:
    """`samples` is N: whole solutions or, in a search over steps, the steps sampled in a round."""
    if strategy not in (*BY_STEP, "revise"):
        model, task, sampling = searcher.model, searcher.task, searcher.sampling
        rollout = sample(model, task, problems, sampling, samples=samples, key=searcher.key)
        return select(searcher, rollout, strategy)
    if searcher.task.episode:
        raise UserError(
            f"--search {strategy} runs no actions. Use majority, best-of-n or weighted."
        )
    if strategy == "revise":
        return revise(searcher, problems, samples)
    if searcher.sampling.thought_limit is not None:
        raise UserError(f"--search {strategy} takes no thinking budget. Set --max-tokens instead.")
    prompts = encode_prompts(searcher.model, problems, searcher.sampling.max_tokens)
    trees = map(Tree, itertools.count(), problems, prompts)
    together = max(_STEPS_AT_ONCE * searcher.model.mesh.size, _FEWEST_STEPS) // samples
    return [
        found
        for some in itertools.batched(trees, max(together, 1))
        for found in _by_step(searcher, some, strategy, samples)
    ]


def _by_step(searcher: Searcher, trees: Sequence[Tree], strategy: str, samples: int) -> list[Found]:
    grower, options = Grower(searcher, searcher.needs_verifier(strategy)), searcher.options
    if strategy == "mcts":
        selection = mcts.uct if options.selection == "uct" else mcts.puct
        chosen = mcts.mcts(grower, trees, samples, options.branching, selection)
    else:
        steps = options.lookahead if strategy == "lookahead" else 0
        chosen = beam(grower, trees, samples, options.branching, steps)
    return [grower.found(tree, node) for tree, node in zip(trees, chosen, strict=True)]
