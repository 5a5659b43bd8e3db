import json

import pytest

from reasonjax.cli import main
from reasonjax.data.ratings import open_ratings
from reasonjax.data.solutions import read_solutions

P, O, N = "positive", "neutral", "negative"  # noqa: E741
SOLUTIONS = [
    {"question": "first", "answer": "4", "steps": ["a", "b", "c"]},
    {"question": "second [/bold]", "response": "d\x1b[2J\ne", "stop_reason": "length"},
]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_text("\n".join(map(json.dumps, [*SOLUTIONS, SOLUTIONS[0]])))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "mine-labels.jsonl"


@pytest.fixture
def label(file, monkeypatch):
    """Types these keys, and then the input ends."""

    def run(keys, *flags, ending=EOFError):
        left = list(keys)

        def typed():
            if not left:
                raise ending
            return left.pop(0)

        monkeypatch.setattr("builtins.input", typed)
        main(["label", str(file), *flags])
        assert not left

    return run


def labels(out):
    return [one.labels for one in read_solutions(out)]


def reasons(out):
    return [json.loads(line)["label"]["finish_reason"] for line in out.read_text().splitlines()]


def test_steps_are_rated_up_to_the_first_error(label, out, capsys):
    label("0-+?+")
    assert labels(out) == [(O, N, None), (P, P)]
    assert reasons(out) == ["found_error", "solution"]
    assert [one.finished for one in read_solutions(out)] == [True, False]
    printed = capsys.readouterr().out
    assert "2 of 2 are done" in printed and "second [/bold]" in printed
    assert "\x1b" not in printed and "3/3" not in printed


def test_the_records_have_prm800ks_fields(label, out, public_data):
    def shape(value):
        if isinstance(value, list):
            return shape(value[0])
        return {k: shape(v) for k, v in value.items()} if isinstance(value, dict) else None

    label("+-q")
    original = (public_data / "prm800k/phase2_sample.jsonl").read_text().splitlines()[0]
    assert shape(json.loads(out.read_text())) == shape(json.loads(original))


def test_a_crash_loses_no_verdict_and_the_next_session_goes_on(label, file, out):
    with pytest.raises(SystemError):
        label("+0", ending=SystemError)
    assert (labels(out), reasons(out)) == ([(P, O, None)], [None])
    file.write_text("\n".join(map(json.dumps, reversed(SOLUTIONS))))
    label("-+")
    assert labels(out) == [(P, O, P), (N, None)]
    label("")


def test_going_back_undoes_a_verdict_even_of_the_solution_before(label, out):
    label("b0b+-b0+x")
    assert (labels(out), reasons(out)) == ([(P, O, P), (None, None)], ["solution", "bad_problem"])


def test_a_skipped_solution_keeps_its_ratings_and_is_not_asked_again(label, out):
    label("+sq")
    label("-")
    assert (labels(out), reasons(out)) == ([(P, None, None), (N, None)], ["give_up", "found_error"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.jsonl", "is the file of solutions"),
        ("other.jsonl", "not a PRM800K"),
        ("x.csv", "jsonl"),
    ],
)
def test_no_other_file_is_overwritten(name, message, label, tmp_path, capsys):
    (tmp_path / "other.jsonl").write_text('{"precious": 1}\n')
    before = {path: path.read_text() for path in tmp_path.glob("[!.]*")}
    with pytest.raises(SystemExit, match="2"):
        label("+", "--out", str(tmp_path / name))
    assert message in capsys.readouterr().err
    assert {path: path.read_text() for path in tmp_path.glob("[!.]*")} == before


def test_two_people_cannot_overwrite_each_others_ratings(label, out, capsys):
    with open_ratings(str(out), "the first"), pytest.raises(SystemExit, match="2"):
        label("+")
    assert "Someone else" in capsys.readouterr().err
