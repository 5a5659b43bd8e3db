"""What STaR, RFT, self-play and self-improvement keep to learn from."""

from random import Random

import numpy as np
import pytest

from reasonjax import rollouts
from reasonjax.data.problem import Problem
from reasonjax.data.step_labels import LabelledSolution
from reasonjax.evaluation.prompting import hinted
from reasonjax.methods.rft import distinct
from reasonjax.methods.self_improve import best_solutions, weighted_vote
from reasonjax.methods.self_play import with_replay, worth_learning
from reasonjax.methods.star import Prompter, StarSettings, collect_rationales, yields
from reasonjax.sampler import Completion
from reasonjax.scorers import Score, correct
from reasonjax.tasks.addition import addition, render
from tests import tiny

TASK = addition(size=1)


def completion(text):
    tokens = np.array(tiny.tokenizer().response(text))
    return Completion(tokens, np.zeros(len(tokens)), text, "end")


def test_the_papers_step_schedules():
    assert StarSettings(round_steps=40).round_lengths() == [40, 48, 57, 69, 82]
    for_sums = StarSettings(rounds=3, round_steps=300, round_growth=1, round_extra_steps=20)
    assert for_sums.round_lengths() == [300, 320, 340]


def test_failures_get_a_hint_that_is_never_kept(monkeypatch):
    replies = {"1+1\n": "#### 2", "a4\n2+2\n": "2+2=4\n#### 4", "a6\n3+3\n": "3+3=5\n#### 6"}

    def generate(model, prompts, *_, **__):
        asked = (model.tokenizer.decode(prompt[1:]) for prompt in prompts)
        return [[completion(replies.get(text, "#### 0"))] for text in asked]

    monkeypatch.setattr("reasonjax.replies.generate", generate)
    prompter = Prompter(StarSettings(hint="a{{answer}}", max_tokens=16))
    problems = [render((n, n)) for n in (1, 2, 3, 4)]
    kept = collect_rationales(tiny.model(), TASK, problems, {"correct": correct}, prompter)
    assert [(one["prompt"], one["hinted"]) for one in kept] == [("1+1", False), ("2+2", True)]
    assert yields(kept, 4, True) == {"yield/unhinted": 1 / 4, "yield/hinted": 1 / 3}


def test_a_multiple_choice_hint_spells_out_the_choice():
    problem = Problem("Where?\n(A) sea\n(B) library", "B")
    assert hinted(problem, "It is {{answer}}").prompt.startswith("It is (B) library\nWhere?")


def test_one_solution_is_kept_for_each_sequence_of_equations():
    texts = ["So 2+3 = 5.", "It is 2+3=5.", "So 3+2 = 5.", "Five.", " Five. "]
    records = [{"prompt": prompt, "solution": text} for prompt in "ab" for text in texts]
    assert distinct(records) == [records[at] for at in (0, 2, 3, 5, 7, 8)]


def solutions(source, right, wrong):
    outcomes = [True] * right + [False] * wrong
    return [
        LabelledSolution(Problem("q"), (str(at),), (None,), outcome, source)
        for at, outcome in enumerate(outcomes)
    ]


def test_a_verifier_relearns_from_balanced_and_mostly_convincing_solutions():
    chosen = worth_learning(solutions("new", 50, 50), range(100), 20, Random(0))
    wrong = {int(one.text) for one in chosen if not one.outcome}
    assert len(chosen) == 20 and len(wrong) == 10 and wrong > set(range(92, 100))


@pytest.mark.parametrize(("replay", "replayed"), [(0.1, 10), (0, 0)])
def test_replay_is_a_share_of_the_examples(replay, replayed):
    mixed = with_replay(solutions("new", 45, 45), solutions("old", 99, 99), replay, Random(0))
    assert [one.source for one in mixed].count("old") == replayed == len(mixed) - 90
    assert 2 * sum(one.outcome for one in mixed) == len(mixed)


def test_the_best_right_solution_is_kept_or_else_that_of_a_weighted_vote():
    group = list(map(completion, ["#### 3", "1\n#### 2", "2\n#### 2", "#### 1"]))
    rollout = rollouts.judged(TASK, [render((1, 1)), Problem("1+2")], [[1], [1]], [group, group])
    kept = best_solutions(rollout, TASK, lambda _: list(map(Score, [9, -9, -8, 0] * 2)), keep=1)
    assert [one["completion"] for one in kept] == ["2\n#### 2", "#### 3"]
    assert weighted_vote(["3", "2", "2", None], [1, 0, 0, 9]) == "3"
    assert weighted_vote(["3", "2", "2"], [0.1, 0, 0]) == "2"
