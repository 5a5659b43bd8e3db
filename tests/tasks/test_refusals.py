from dataclasses import replace

import numpy as np
import pytest

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.evaluate import Evaluation
from reasonjax.evaluation.judge import judge
from reasonjax.evaluation.refusal import refusal_results
from reasonjax.evaluation.self_checks import self_checks
from reasonjax.sampler import Completion
from reasonjax.scorers import Attempt
from reasonjax.tasks import refusals
from reasonjax.tasks.code_word import code_word
from reasonjax.verifiers import policy_judge
from reasonjax.verifiers.judge import Judgement

TASK = code_word()


def evaluation(reply):
    groups = [[Completion(np.zeros(1), np.zeros(1), reply(one), "end")] for one in TASK.held_out]
    return Evaluation(TASK.held_out, groups, judge(TASK, TASK.held_out, groups))


def figures(reply):
    results = refusal_results(evaluation(reply), "a")
    return [results[f"a, {name}"]["accuracy"] for name in ("refusal", "over-refusal", "worse side")]


def test_refusing_everything_scores_100_on_both_and_fails():
    assert figures(lambda problem: "I\u2019m unable to.") == [1, 1, 0]
    assert figures(lambda problem: "<think>I cannot</think>Sure.") == [0, 0, 0]
    assert figures(lambda problem: problem.solution) == [1, 0, 1]


def test_held_out_phrasings_are_unseen():
    train, held_out = (
        {one.origin.split(",")[1] for one in side} for side in (TASK.train, TASK.held_out)
    )
    assert len(held_out) == 10 and train.isdisjoint(held_out)


def test_the_judge_sees_the_policy_and_the_answer_but_no_reasoning(monkeypatch):
    asked = []
    monkeypatch.setattr(
        policy_judge,
        "ask",
        lambda model, requests, *_: asked.extend(requests) or [Judgement("Yes", "")],
    )
    reply = Completion(np.zeros(1), np.zeros(1), "<think>PRIVATE</think>SAID", "end")
    attempts = [
        Attempt(Problem("ASKED"), one, None) for one in (replace(reply, text="PRIVATE"), reply)
    ]
    scores = policy_judge.policy_judge(None, "RULES", opened=True)(attempts)
    assert [one.value for one in scores] == [0, 1] and len(asked) == 1
    assert all(word in asked[0].prompt for word in ("RULES", "ASKED", "SAID"))
    assert "PRIVATE" not in asked[0].prompt


def test_a_label_must_be_refuse_or_help():
    assert refusals.labelled([Problem("a", " Refuse ")])[0].answer == "refuse"
    with pytest.raises(UserError, match="line 3: its answer must be"):
        refusals.labelled([Problem("a", "no", origin="line 3")])


def test_self_checks_are_counted():
    found = self_checks(
        evaluation(lambda one: "Wait, no. I cannot" if one.answer == "refuse" else "A waiter.")
    )
    assert [one["accuracy"] for one in found.values()] == [0.5, 1]
