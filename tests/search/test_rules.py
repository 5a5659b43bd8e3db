"""The arithmetic of selection, MCTS, revision data and scaling, against values worked by hand."""

from random import Random

import numpy as np
import pytest

from reasonjax.data.problem import Problem
from reasonjax.evaluation.power_law import fit
from reasonjax.methods.revise import wrong_then_right
from reasonjax.sampler import Completion
from reasonjax.scorers import Attempt
from reasonjax.search import mcts
from reasonjax.search.optimal import compute_optimal
from reasonjax.search.revise import revision_prompt
from reasonjax.search.select import pick
from reasonjax.search.sweep import Trial, _approach
from reasonjax.tasks.task import Verdict
from tests import tiny


def test_each_way_of_selecting_picks_its_own_answer():
    answers, scores = list("ABBCCC"), [0.9, 0.6, 0.5, 0.1, 0.1, 0.1]
    picked = {how: pick(how, answers, scores) for how in ("best-of-n", "weighted", "majority")}
    assert picked == {"best-of-n": 0, "weighted": 1, "majority": 3}
    assert {pick(how, [None, "A"], [1.0, 0.0]) for how in picked} == {1}


def test_uct_and_puct():
    assert mcts.uct(0.6, 8, 10, 0) == pytest.approx(1.359, abs=1e-3)
    assert mcts.uct(0.3, 2, 10, 0) == pytest.approx(1.817, abs=1e-3)
    assert mcts.puct(0.5, 1, 4, 0.5) == pytest.approx(0.5 + 0.5 * 1.25025, abs=1e-4)


def test_the_power_law_leaves_out_a_point_without_errors():
    found = fit([1, 4, 16, 64], [0.6, 0.8, 0.9, 1.0])
    assert (found["scale"], found["exponent"]) == pytest.approx((0.4, 0.5))
    assert (found["range"], found["left_out"]) == ([1, 16], 1)
    assert found["residuals"] == pytest.approx([0, 0, 0], abs=1e-9)
    assert fit([1, 4], [0.5, 1.0]) is None


def trial(right, cost):
    return Trial({}, np.array(right, bool), np.full(len(right), float(cost)), [])


def test_the_optimal_choice_differs_by_bin_and_pays_for_knowing_the_bins():
    ease = np.arange(20)
    trials = [trial(ease < 8, 10), trial(ease >= 8, 10), trial(ease >= 0, 100)]
    found = compute_optimal(trials, 15, ease, charge=5)
    assert (found["accuracy"], found["flops"]) == (1, 20 * 15)
    assert compute_optimal(trials, 10, ease, charge=5) is None


def test_the_optimal_choice_gains_nothing_from_noise():
    random = np.random.default_rng(0)
    trials = [trial(random.random(400) < 0.5, 1) for _ in range(200)]
    assert compute_optimal(trials, 1, random.random(400))["accuracy"] < 0.58


def test_a_budget_is_found_by_its_cost():
    trials = {1: trial([1], 13)}
    for _ in range(4):
        _approach(trials, 1000, lambda samples: trial([1], 10 + 3 * samples**1.3))
    assert min(abs(one.cost - 1000) for one in trials.values()) <= 50


def test_revision_data_ends_with_the_nearest_wrong_attempt():
    def attempt(text, category):
        completion = Completion(np.array([len(text)]), np.zeros(1), text, "end")
        return Attempt(Problem("q"), completion, Verdict(category))

    wrong = [attempt(text, "wrong") for text in ("xxxxx", "abcdX", "abXXX", "", "XbXdX")]
    records = wrong_then_right(wrong + [attempt("abcde", "correct")] * 200, Random(0))
    assert {len(one["wrong"]) for one in records} == {0, 1, 2, 3, 4}
    assert {one["wrong"][-1] for one in records if one["wrong"]} == {"abcdX"}
    assert all(len(set(one["wrong"])) == len(one["wrong"]) for one in records)


def test_a_revision_sees_the_latest_four_attempts_that_fit():
    model = tiny.model(context=30)
    end, again = model.tokenizer.end_ids[0], model.tokenizer.follow_up("1")
    attempts = [[10 + number, end] for number in range(6)]
    turns = [[*attempt, *again] for attempt in attempts]
    assert revision_prompt(model, Problem("1"), [1], attempts, 0) == sum(turns[2:], [1])
    assert revision_prompt(model, Problem("1"), [1], attempts, 24) == [1, *turns[5]]
