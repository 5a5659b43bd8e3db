import pytest

from reasonjax.data.problem import Problem
from reasonjax.errors import UserError
from reasonjax.evaluation.prompting import choose_examples, few_shot, zero_shot


def test_few_shot_puts_worked_examples_before_the_question():
    shown = few_shot(Problem("2+{x}?", "5"), [Problem("1+1?", "2", "Two.\n#### 2")])
    assert shown.prompt == "Question: 1+1?\nAnswer: Two.\n#### 2\n\nQuestion: 2+{x}?\nAnswer:"
    assert shown.answer == "5"


def test_in_a_conversation_only_the_last_message_changes():
    system = {"role": "system", "content": "Be brief."}
    shown = zero_shot(Problem([system, {"role": "user", "content": "1+1?"}]))
    assert shown.prompt == [system, {"role": "user", "content": "1+1?\nLet's think step by step."}]


def test_examples_have_solutions_and_are_never_an_evaluated_problem():
    worked = [Problem(f"What is {n}?", solution=str(n)) for n in range(6)]
    candidates, evaluated = [*worked, Problem("Unsolved")], worked[:4]
    assert sorted(e.solution for e in choose_examples(candidates, evaluated, 2, 0)) == ["4", "5"]
    with pytest.raises(UserError, match="found 2"):
        choose_examples(candidates, evaluated, 3, 0)
