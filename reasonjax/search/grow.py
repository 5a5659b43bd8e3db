"""All that a search over steps can do: extend nodes, and score them. Many trees share a batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from reasonjax.rollouts import judged
from reasonjax.sampler import Completion
from reasonjax.sampler.coroutines import derive_stream, run_coroutines
from reasonjax.sampler.prefixes import SEARCH_MEMORY_SHARE, PrefixCache
from reasonjax.sampler.scripts import Draw, Script
from reasonjax.sampler.stops import cut
from reasonjax.sampler.types import StopReason
from reasonjax.scorers import Attempt
from reasonjax.search.searcher import Found, Searcher
from reasonjax.search.tree import Node, Tree
from reasonjax.search.verifier import Verifier


class Grower:
    """The policy's and the verifier's caches last as long as it does."""

    def __init__(self, searcher: Searcher, verifier: Verifier) -> None:
        self._searcher = searcher
        # The verifier's cache copies its weights, which the policy's must see as used memory.
        self._scorer = verifier.cached() if searcher.cached else verifier.scorer
        self._cache = PrefixCache(searcher.model, SEARCH_MEMORY_SHARE)

    def expand(self, parents: Sequence[Node]) -> list[Node]:
        """A sampled, scored step after each. A parent may be given many times."""
        children, new = self._extend(parents, self._searcher.sampling.temperature), []
        for at, child in enumerate(children):
            children[at] = known = parents[at].children.setdefault(child.tokens, child)
            known.count += 1
            new += [child] if known is child else []
            child.tree.leaves += [known] if known.finished else []
        self._score(new)
        return children

    def look_ahead(self, nodes: Sequence[Node], steps: int) -> list[float]:
        """Each one's score after up to so many greedy steps, which are then forgotten."""
        ends = {node: node for node in nodes}
        for _ in range(steps):
            going = [node for node, end in ends.items() if not end.finished]
            ends.update(zip(going, self._extend([ends[one] for one in going], 0), strict=True))
        self._score([end for node, end in ends.items() if end is not node])
        return [ends[node].score for node in nodes]

    def found(self, tree: Tree, chosen: Node) -> Found:
        assert chosen.attempt is not None
        candidates = [leaf.attempt for leaf in tree.leaves if leaf.attempt]
        cost = self._searcher.cost(len(tree.prompt), tree.generated, tree.scored)
        scores = [leaf.score for leaf in tree.leaves]
        return Found(chosen.attempt, candidates, scores, cost, tree.drawing(chosen))

    def _extend(self, parents: Sequence[Node], temperature: float) -> list[Node]:
        """The last step that a search may take runs on to the solution's end."""
        searcher, options = self._searcher, self._searcher.options
        whole = dataclasses.replace(searcher.sampling, temperature=temperature)
        step_tokens = min(options.step_tokens, whole.max_tokens)
        step = dataclasses.replace(whole, max_tokens=step_tokens, line=True, stop=())
        coroutines, streams = [], []
        for parent in parents:
            tree, is_last = parent.tree, len(list(parent.path())) >= options.most_steps
            sampling = whole if is_last else step
            limit = min(sampling.max_tokens, whole.max_tokens - len(parent.tokens))
            tree.draws += 1
            coroutines.append(_draw_once(Draw(tree.prompt + parent.tokens, sampling, limit)))
            streams.append(derive_stream(tree.number, tree.draws))
        if not searcher.cached:
            self._cache.clear_cache()
        steps = run_coroutines(
            searcher.model, coroutines, searcher.key, self._cache, streams=streams
        )
        return list(map(self._child, parents, steps))

    def _child(self, parent: Node, step: Completion) -> Node:
        sampling, tokens = self._searcher.sampling, (*parent.tokens, *step.tokens.tolist())
        parent.tree.generated += len(step.tokens)
        if known := parent.children.get(tokens):
            return dataclasses.replace(known, children={})
        whole = self._searcher.model.tokenizer.decode(tokens)
        text = cut(whole, sampling.stop)
        # To a scorer, "length" says that the solution has not ended.
        reason: StopReason = "stop" if text != whole else "length"
        reason = "end" if step.stop_reason == "end" else reason
        earlier = parent.attempt.completion.logprobs if parent.attempt else step.logprobs[:0]
        logprobs = np.concatenate([earlier, step.logprobs])
        completion = Completion(np.array(tokens, np.int32), logprobs, text, reason)
        finished = reason != "length" or len(tokens) >= sampling.max_tokens
        attempt = Attempt(parent.tree.problem, completion, None)
        return Node(parent.tree, parent, tokens, attempt, finished)

    def _score(self, nodes: Sequence[Node]) -> None:
        """A finished solution that gives no answer is worth nothing, whatever the verifier says."""
        attempts = {node: node.attempt for node in nodes if node.attempt}
        ended = [node for node in attempts if node.finished]
        problems, groups = (
            [n.tree.problem for n in ended],
            [[attempts[n].completion] for n in ended],
        )
        attempts.update(
            zip(ended, judged(self._searcher.task, problems, [], groups).attempts, strict=True)
        )
        scores = self._scorer(list(attempts.values())) if attempts else []
        for (node, attempt), score in zip(attempts.items(), scores, strict=True):
            is_void = attempt.verdict and attempt.verdict.answer is None and not attempt.correct
            node.attempt, node.score = attempt, min(score.value, 0) if is_void else score.value
            node.tree.scored.append((attempt, score))


def _draw_once(draw: Draw) -> Script[Completion]:
    return (yield draw)
