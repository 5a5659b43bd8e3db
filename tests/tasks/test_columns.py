import pytest

from reasonjax.data.records import Record
from reasonjax.errors import UserError
from reasonjax.tasks.columns import to_problem
from reasonjax.tasks.settings import DataSettings

USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "So it is \\boxed{4}."}
PICK = "Q\n(A) x\n(B) y"


def convert(fields, **settings):
    return to_problem(Record(fields, "a.jsonl, line 7"), DataSettings(**settings))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"question": "Q", "answer": "Add.\n#### 4"}, ("Q", "4", "Add.\n#### 4")),
        ({"PROBLEM": "Q", " Final Answer": "007"}, ("Q", "007", None)),
        ({"problem": "Q", "solution": REPLY["content"]}, ("Q", "4", REPLY["content"])),
        ({"problem": "Q", "solution": "1/2"}, ("Q", "1/2", "1/2")),
        ({"problem": "Q", "solution": "It is hard to say."}, ("Q", None, "It is hard to say.")),
        ({"problem": "Q", "solution": ["Add.", "#### 4"]}, ("Q", "4", "Add.\n#### 4")),
        ({"Body": "B.", "Question": "Q", "Answer": 50.0}, ("B. Q", "50", None)),
        ({"prompt": "Q", "answer": 1e-7}, ("Q", "0.0000001", None)),
        ({"prompt": "Q", "answer": 0}, ("Q", "0", None)),
        ({"prompt": "Q", "answer": float("nan")}, ("Q", None, None)),
        ({"prompt": "Q", "answer": " "}, ("Q", None, None)),
        ({"instruction": "Q", "input": "I", "output": "4"}, ("Q\n\nI", "4", "4")),
        ({"question": {"problem": "Q", "ground_truth_answer": "4"}}, ("Q", "4", None)),
        ({"messages": [USER, REPLY]}, ([USER], "4", REPLY["content"])),
        ({"prompt": [USER], "completion": [REPLY]}, ([USER], "4", REPLY["content"])),
        ({"prompt": [USER], "reward_model": {"ground_truth": "4"}}, ([USER], "4", None)),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, (PICK, "B", None)),
        ({"question": "Q", "choices": '["x", "y"]', "answer": "y"}, (PICK, "B", None)),
        ({"question": "Q", "options": ["A)x", "B)y"], "answer": "(b)"}, (PICK, "B", None)),
        (
            {
                "question": "Q",
                "choices": {"label": ["1", "2"], "text": ["x", "y"]},
                "answerKey": "1",
            },
            (PICK, "A", None),
        ),
        ({"question": "Q", "choices": [1, 0], "answer": 1}, ("Q\n(A) 1\n(B) 0", "A", None)),
        (
            {"question": "Q", "A": "x", "B": "y", "C": "", "D": "", "answer": "B"},
            (PICK, "B", None),
        ),
        ({"question": "Q", "a": 1, "b": 2, "c": 3, "d": 4, "answer": 10}, ("Q", "10", None)),
    ],
)
def test_usual_columns_are_recognised(fields, expected):
    problem = convert(fields)
    assert (problem.prompt, problem.answer, problem.solution) == expected
    assert problem.columns == fields


def test_columns_can_be_named_or_templated():
    problem = convert(
        {"Text": "Is {{secret}} odd?", "secret": "s", "meta": {"gold": "no", "level": 2}},
        prompt_column="{{ text }} Use \\boxed{}.",
        answer_column="meta.gold",
        solution_column="#### {{meta.gold}}",
        stratum_column="level {{meta.level}}",
    )
    assert problem.prompt == "Is {{secret}} odd? Use \\boxed{}."
    assert (problem.answer, problem.solution, problem.stratum) == ("no", "#### no", "level 2")


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"text": "Q"}, {}, "no question. The columns are 'text'.*--prompt-column"),
        ({"question": " "}, {}, "no question"),
        ({"text": "Q"}, {"prompt_column": "txet"}, "Did you mean 'text'"),
        ({"text": "Q"}, {"prompt_column": "{text}"}, "double braces"),
        ({"text": "Q"}, {"prompt_column": "{{text.__class__}}"}, "Unknown column"),
        ({"messages": [{"from": "human"}]}, {}, "needs a 'role'"),
        ({"messages": [REPLY]}, {}, "role is 'user'"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "z"}, {}, "none of the choices"),
        ({"question": "Q", "choices": 4}, {}, "must be a list"),
        ({"question": "\ud83d"}, {}, "half of a"),
    ],
)
def test_a_bad_record_is_named_by_its_line(fields, settings, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 7: .*{message}"):
        convert(fields, **settings)
