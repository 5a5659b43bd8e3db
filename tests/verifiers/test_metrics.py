"""Each measure against its definition, worked by hand or by brute force."""

from collections import Counter
from itertools import combinations, product
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.data.problem import Problem
from reasonjax.data.step_labels import LabelledSolution, labels_to_error
from reasonjax.scorers import Score
from reasonjax.verifiers import metrics
from reasonjax.verifiers.assess import assess, calibration_curves

SCORED = st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=7)


def test_f1_is_the_harmonic_mean_of_two_accuracies():
    # A late or early guess at an error is a miss: 1 of 4 found, and 3 of 4 passed.
    result = metrics.first_error_f1([0, 2, 0, -1, -1, -1, -1, 3], [0, 1, 1, 2, -1, -1, -1, -1])
    assert (result["erroneous"]["accuracy"], result["error_free"]["accuracy"]) == (0.25, 0.75)
    assert result["value"] == pytest.approx(0.375)


@pytest.mark.parametrize("predicted", [[-1, -1], [0, 0], [1, 1]])
def test_always_giving_one_verdict_has_an_f1_of_zero(predicted):
    assert metrics.first_error_f1(predicted, [0, -1])["value"] == 0


def test_auc_is_the_share_of_pairs_in_order_with_ties_as_halves():
    random = np.random.default_rng(0)
    right = random.random(60) < 0.3
    scores = random.integers(0, 5, 60) + right
    pairs = product(scores[right], scores[~right])
    expected = mean((np.sign(good - bad) + 1) / 2 for good, bad in pairs)
    assert metrics.auc(scores, right)["value"] == pytest.approx(expected)
    assert metrics.auc(np.full(60, 0.5), right)["value"] == 0.5


def test_an_interval_has_the_theorys_width_and_copies_of_a_problem_do_not_narrow_it():
    scores, right = np.random.default_rng(0).random(200), np.arange(200) % 2 == 0
    once = metrics.auc(scores, right)
    deviation = np.sqrt(201 / (12 * 100 * 100))  # of Mann and Whitney's U / (m n), by chance
    assert once["high"] - once["low"] == pytest.approx(2 * 1.96 * deviation, rel=0.1)
    copied = metrics.auc(np.tile(scores, 4), np.tile(right, 4), [*range(200)] * 4)
    assert copied == pytest.approx(once | {"n": 800})


def test_calibration_compares_each_bins_mean_with_its_share_right():
    chances, right = [0.12, 0.18, 0.9, 1.0, 0.95], [False, True, True, True, True]
    error = (2 * abs(0.15 - 0.5) + 3 * abs(0.95 - 1)) / 5
    assert metrics.calibration_error(chances, right)["value"] == pytest.approx(error)
    points = metrics.calibration_curve(chances, right).lines["verifier"]
    np.testing.assert_allclose([(one.x, one.y) for one in points], [(0.15, 0.5), (0.95, 1)])


@given(SCORED, st.data())
def test_best_of_n_is_the_mean_over_every_subset(samples, data):
    n = data.draw(st.integers(1, len(samples)))
    expected = mean(
        mean(right for score, right in subset if score == max(subset)[0])
        for subset in combinations(samples, n)
    )
    scores, right = zip(*samples, strict=True)
    assert metrics.best_of_n([scores], [right], n)["accuracy"] == pytest.approx(expected)


@given(st.lists(st.sampled_from(["a", "b", "c", None]), min_size=1, max_size=7), st.data())
def test_majority_of_n_is_near_the_mean_over_every_subset(answers, data):
    def share(subset):
        votes = Counter(filter(None, subset))
        winners = [answer for answer in votes if votes[answer] == max(votes.values())]
        return ("a" in winners) / max(len(winners), 1)

    n = data.draw(st.integers(1, len(answers)))
    found = metrics.majority_of_n([answers], [[answer == "a" for answer in answers]], n)
    tolerance = 1e-9 if n in (1, len(answers)) else 0.06
    expected = mean(map(share, combinations(answers, n)))
    assert found["accuracy"] == pytest.approx(expected, abs=tolerance)


def test_a_perfect_verifiers_curve_is_pass_at_n():
    right = [[True] + [False] * 5]
    lines = metrics.selection_curve({"oracle": right}, [list("abbbbb")], right).lines
    np.testing.assert_allclose(
        [(one.x, one.y) for one in lines["oracle"]], [(n, n / 6) for n in (1, 2, 4, 6)]
    )
    assert lines["majority"][-1].y == 0


def solution(question, steps, error):
    labels = labels_to_error(len(steps), error)
    return LabelledSolution(Problem(question), steps, labels, error == -1)


SOLUTIONS = [
    solution("q", ("a", "bb"), -1),
    solution("q", ("a", "cccc", "d"), 1),
    solution("r", ("eeeeee",), -1),
    solution("r", ("fff",), 0),
]


def values(results):
    return {name: one.get("value", one.get("accuracy")) for name, one in results.items()}


def test_assessment_gives_each_measure_beside_length_alone():
    # The step after the error scores 0.9, and would lower the AUC if it counted as wrong.
    steps = [(0.8, 0.8), (0.8, 0.2, 0.9), (0.8,), (0.6,)]
    scores = [Score(min(one), one) for one in steps]
    assert values(assess(SOLUTIONS, scores)) == pytest.approx(
        {
            "first-error F1": 2 / 3,
            "step AUC": 1,
            "step AUC, length only": 6 / 8,
            "step calibration error": (4 * 0.2 + 0.2 + 0.6) / 6,
            "outcome AUC": 1,
            "outcome AUC, length only": 2 / 4,
            "outcome calibration error": (2 * 0.2 + 0.2 + 0.6) / 4,
            "best of 2": 1,
            "best of 2, length only": 0.5,
            "one at random": 0.5,
        }
    )
    assert assess(SOLUTIONS, scores, threshold=0.7)["first-error F1"]["value"] == 1


def test_assessment_leaves_out_what_labels_or_scores_cannot_give():
    rewards = [Score(value) for value in (3.0, -1.0, 2.0)]
    assert list(assess(SOLUTIONS[:3], rewards)) == ["outcome AUC", "outcome AUC, length only"]
    assert calibration_curves(SOLUTIONS[:3], rewards) == {}
    assert assess(SOLUTIONS[:1], [Score(1.0, (1.0, 1.0))]) == assess([], []) == {}
