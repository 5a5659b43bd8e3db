from itertools import combinations

import numpy as np
import pytest

from reasonjax.evaluation.statistics import estimate, majority, pass_at_k


@pytest.mark.parametrize(
    ("right", "n", "low", "high"),
    [(5, 10, 0.2366, 0.7634), (0, 20, 0.0, 0.1611), (20, 20, 0.8389, 1.0), (1, 29, 0.0061, 0.1718)],
)
def test_wilson_intervals(right, n, low, high):
    found = estimate([True] * right + [False] * (n - right))
    assert found == pytest.approx(
        {"accuracy": right / n, "low": low, "high": high, "n": n}, abs=1e-4
    )
    assert 0 <= found["low"] <= found["accuracy"] <= found["high"] <= 1


def test_intervals_cover_the_truth_when_problems_differ_in_difficulty():
    random = np.random.default_rng(0)
    scores = random.binomial(8, random.beta(0.2, 0.8, size=(500, 50))) / 8  # the mean is 0.2
    found = [estimate(list(row)) for row in scores]
    assert np.mean([f["low"] <= 0.2 <= f["high"] for f in found]) >= 0.95


@pytest.mark.parametrize("correct", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(correct):
    outcomes = [True] * correct + [False] * (6 - correct)
    for k in range(1, 7):
        expected = np.mean([any(subset) for subset in combinations(outcomes, k)])
        assert pass_at_k(6, correct, k) == pytest.approx(expected)


def test_pass_at_k_by_hand_and_with_many_samples():
    assert pass_at_k(10, 2, 4) == pytest.approx(2 / 3)
    assert pass_at_k(4096, 1, 2048) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("answers", "winner"),
    [(list("ABBCCC"), 3), (list("BAAB"), 0), ([None, None, "A"], 2), ([None, None], 0)],
)
def test_majority_ignores_non_answers_and_breaks_ties_by_first_appearance(answers, winner):
    assert majority(answers) == winner
