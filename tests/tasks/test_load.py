import json

import pytest

from reasonjax.errors import UserError
from reasonjax.tasks.load import load_evaluation, load_task
from reasonjax.tasks.settings import DataSettings


def write(path, numbers):
    rows = [{"question": f"What is {n} doubled?", "answer": str(2 * n)} for n in numbers]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def prompts(problems):
    return [problem.prompt for problem in problems]


def test_the_hold_out_depends_on_the_questions_alone(tmp_path):
    settings = DataSettings(data=write(tmp_path / "a.jsonl", range(100)))
    task = load_task(settings)
    assert (len(task.train), len(task.held_out), task.notes) == (80, 20, ())
    assert load_task(settings, hold_out=7).held_out == task.held_out[:7]
    assert len(load_task(settings, hold_out=0).train) == 100
    backwards = load_task(DataSettings(data=write(tmp_path / "b.jsonl", range(99, -1, -1))))
    assert prompts(backwards.held_out) == prompts(task.held_out)


def test_copies_of_a_held_out_problem_leave_training(tmp_path):
    task = load_task(DataSettings(data=write(tmp_path / "a.jsonl", [*range(20)] * 3)))
    assert (len(task.train), len(set(prompts(task.held_out)))) == (48, 4)
    assert set(prompts(task.train)).isdisjoint(prompts(task.held_out))
    assert task.notes[0].startswith("Removed 8 of 56 training problems as equal")


@pytest.mark.parametrize("load", [load_task, load_evaluation])
def test_overlap_with_eval_data_is_removed_and_reported(tmp_path, load):
    train, test = write(tmp_path / "a.jsonl", range(10)), write(tmp_path / "b.jsonl", range(8, 12))
    task = load(DataSettings(data=train, eval_data=test))
    assert (len(task.train), len(task.held_out)) == (8, 4)
    assert f"{train}, line 9, which matches {test}, line 1." in task.notes[0]


def test_evaluation_takes_a_whole_file_in_a_fixed_shuffled_order(tmp_path):
    settings = DataSettings(data=write(tmp_path / "a.jsonl", range(30)))
    task = load_evaluation(settings)
    answers = [int(problem.answer) for problem in task.held_out]
    assert answers != sorted(answers) == list(range(0, 60, 2))
    assert not task.train
    assert load_evaluation(settings).held_out == task.held_out


def test_data_that_leaves_nothing_is_refused(tmp_path):
    data = write(tmp_path / "a.jsonl", range(3))
    assert "Nothing is held out" in load_task(DataSettings(data=data)).notes[0]
    with pytest.raises(UserError, match=r"nothing to train on\. Removed 3 of 3"):
        load_task(DataSettings(data=data, eval_data=data))
    with pytest.raises(UserError, match="holds no problems"):
        load_task(DataSettings(data=write(tmp_path / "empty.jsonl", [])))


def test_a_problem_without_an_answer_is_kept_and_never_correct(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nOne?,1\nOpen?,\nTwo?,2\n")
    task = load_task(DataSettings(data=str(tmp_path / "a.csv")), hold_out=0)
    verdicts = task.check(task.train, ["#### 1"] * 3)
    assert [verdict.category for verdict in verdicts] == ["correct", "no_reference", "wrong"]
    assert "1 of 3 problems have no answer" in task.notes[0] and "line 3" in task.notes[0]


def test_a_column_setting_is_refused_for_a_built_in_task():
    with pytest.raises(UserError, match="--prompt-column is for files"):
        load_task(DataSettings(data="addition", prompt_column="Solve {{prompt}}"))


def test_each_side_keeps_its_own_checker():
    task = load_task(DataSettings(data="addition:size=5", eval_data="least-n:size=1"))
    problems = [task.held_out[0], task.train[0], task.held_out[1]]
    verdicts = task.check(problems, ["?", "?", problems[2].solution])
    assert [verdict.category for verdict in verdicts] == ["invalid_json", "unparseable", "correct"]
    assert "always 0" in task.controls


@pytest.mark.parametrize(
    ("file", "count", "answered", "solved", "first_answer"),
    [
        ("gsm8k/train.jsonl", 7473, 7473, 7473, "72"),
        ("gsm8k/test.jsonl", 1319, 1319, 1319, "18"),
        ("gsm8k/example_model_solutions.jsonl", 1319, 1319, 1319, "18"),
        ("math/math500_test.jsonl", 500, 500, 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("math/math_train_answers.json", 7500, 7498, 0, r"\frac{1}{4}"),
        ("math_model_outputs/math_cot_100.jsonl", 100, 100, 100, "420"),
        ("prm800k/phase1_test.jsonl", 106, 106, 0, "29"),
        ("processbench/gsm8k.json", 400, 0, 0, None),
        ("svamp/SVAMP.json", 1000, 1000, 0, "51"),
        ("commonsenseqa/dev_rand_split.jsonl", 1221, 1221, 0, "A"),
    ],
)
def test_public_files_load_as_they_are(public_data, file, count, answered, solved, first_answer):
    problems = load_task(DataSettings(data=str(public_data / file)), hold_out=0).train
    assert len(problems) == count
    assert sum(problem.answer is not None for problem in problems) == answered
    assert sum(problem.solution is not None for problem in problems) == solved
    assert problems[0].answer == first_answer
