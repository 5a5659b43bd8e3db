import jax
import numpy as np
import pytest
from rich.console import Console

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation import evaluate as module
from reasonjax.evaluation.evaluate import control_results, equal_budget_evaluations, evaluate
from reasonjax.evaluation.tables import results_table
from reasonjax.sampler import Completion, Sampling
from reasonjax.tasks.load import check_answers
from reasonjax.tasks.task import Task

PROBLEMS = [
    Problem("first", "1", stratum="easy"),
    Problem("second", "2", stratum="easy"),
    Problem("third", "0", stratum="[bold]hard\x1b[2J"),
]
TASK = Task("scripted", [], PROBLEMS, check_answers, controls={"always 0": "0"})
KEY = jax.random.key(0)

# A "model" here is its responses to each problem. "..." marks one that ran out of tokens.
WEAK = [["7", "1", "1.0", "no idea"], ["2", "3", "3", "2..."], ["0...", "0...", "0...", "0..."]]
STRONG = [["1"] * 4, ["2"] * 4, ["5", "0", "0", "0"]]


@pytest.fixture(autouse=True)
def scripted_sampler(monkeypatch):
    def completion(text):
        reason = "length" if text.endswith("...") else "stop"
        return Completion(np.zeros(5, int), np.zeros(5), text, reason)

    def generate(script, prompts, sampling, *, samples, key):
        return [[completion(text) for text in group[:samples]] for group in script]

    monkeypatch.setattr(module, "encode_prompts", lambda model, problems, limit: problems)
    monkeypatch.setattr("reasonjax.replies.generate", generate)


def test_one_sample_is_counted_by_category_and_stratum():
    evaluation = evaluate(WEAK, TASK, PROBLEMS, Sampling(temperature=0), key=KEY)
    result = evaluation.result()
    assert (result["accuracy"], result["n"], result["tokens"]) == (1 / 3, 3, 15)
    assert result["categories"] == {"wrong": 1, "correct": 1, "truncated": 1}
    assert [(s["accuracy"], s["n"]) for s in result["strata"].values()] == [(0, 1), (0.5, 2)]
    assert "pass_at" not in result
    assert evaluation.records()[2] == {
        "prompt": "third",
        "completion": "0...",
        "answer": "0",
        "stop_reason": "length",
        "tokens": 5,
        "category": "truncated",
    }


def test_the_delivered_answer_is_reported_apart_from_any_candidate_being_right():
    result = evaluate(WEAK, TASK, PROBLEMS, Sampling(), samples=4, key=KEY).result()
    assert result["accuracy"] == 1 / 3  # the second problem's truncated 2 does not vote
    assert result["any_correct"]["accuracy"] == 2 / 3
    assert result["sampled"]["accuracy"] == 3 / 12
    assert result["pass_at"]["2"]["accuracy"] == pytest.approx((5 / 6 + 3 / 6 + 0) / 3)
    assert (result["sampled"]["n"], result["tokens"]) == (3, 60)
    counts = {"truncated": 5, "wrong": 3, "correct": 3, "unparseable": 1}
    assert result["sample_categories"] == counts


def equal_budget():
    evaluations = equal_budget_evaluations(WEAK, STRONG, TASK, PROBLEMS, Sampling(), 4, KEY)
    return {name: evaluation.result() for name, evaluation in evaluations.items()}


def test_equal_budget_gives_four_results_with_their_costs():
    results = equal_budget()
    assert {name: (r["accuracy"], r["tokens"]) for name, r in results.items()} == {
        "base once": (1 / 3, 15),
        "base vote of 4": (1 / 3, 60),
        "trained once": (2 / 3, 15),
        "trained vote of 4": (1, 60),
    }


def test_a_control_is_graded_like_a_model_and_spends_nothing():
    result = control_results(TASK, PROBLEMS)["always 0"]
    assert (result["accuracy"], result["tokens"]) == (1 / 3, 0)
    assert result["strata"]["easy"]["accuracy"] == 0


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(UserError, match="copies"):
        evaluate(WEAK, TASK, PROBLEMS, Sampling(temperature=0), samples=4, key=KEY)
    with pytest.raises(UserError, match=r"mine\.csv, line 3 has no answer"):
        evaluate(WEAK, TASK, [Problem("?", origin="mine.csv, line 3")], Sampling(), key=KEY)
    with pytest.raises(UserError, match="no problems"):
        evaluate(WEAK, TASK, [], Sampling(), key=KEY)


def test_the_table_fits_80_columns_and_shows_data_as_text():
    results = equal_budget()
    results["base vote of 4"] |= {"tokens": 123_456_789, "categories": {"unparseable": 1319}}
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(results_table(results))
    shown = captured.get()
    for text in ("[bold]hard", "6.1 to 79.2", "pass@4 (any right)", "1319 unparseable"):
        assert text in shown
    assert "123,456,789" in shown and "\x1b" not in shown
