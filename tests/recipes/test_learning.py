"""Recipes learn at their defaults. Controls and the larger evaluations are left to the studies."""

import pytest

from tests.runs import train_apart

pytestmark = pytest.mark.slow


def test_star_reaches_the_papers_accuracy(tmp_path):
    results = train_apart(["star", "--controls", "off"], tmp_path / "run")
    assert results["before"]["accuracy"] < 0.4 and results["after"]["accuracy"] >= 0.895


def test_thoughts_lower_the_loss_of_hard_tokens(tmp_path):
    results = train_apart(["quiet-star"], tmp_path / "run")
    assert results["gain over control, hard tokens"]["low"] > 0
    assert results["gain over control, all tokens"]["low"] > 0


def test_a_process_model_beats_an_outcome_model_and_the_majority(tmp_path):
    results = train_apart(["prm", "--best-of", 64], tmp_path / "run")
    assert results["prm"]["low"] > max(results[name]["accuracy"] for name in ("orm", "majority"))


def test_the_whole_route_ends_at_95_percent_from_a_base_under_20(tmp_path):
    results = train_apart(["reasoner", "--skip", "search"], tmp_path / "run")
    assert results["before"]["accuracy"] < 0.2 and results["after"]["accuracy"] >= 0.95
    assert results["refusal"]["low"] > 0.7 and results["over-refusal"]["high"] < 0.3
