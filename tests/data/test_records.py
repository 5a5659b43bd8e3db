import csv
import datetime
import decimal
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.data import records
from reasonjax.data.records import read_records
from reasonjax.errors import UserError

ROWS = [{"question": "One, or two?", "answer": "007"}, {"question": "Half?", "answer": "NA"}]
CSV = 'question,answer\n"One, or two?",007\nHalf?,NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(folder / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "\n,\n" + CSV.replace("\n", "\n,\n\n")),
        ("a.csv", "Week 3,\n" + CSV),
        ("a.csv", "Sums, week 3\n\n" + CSV),
        ("a.csv", "sep=;\nquestion;answer\nOne, or two?;007\nHalf?;NA"),
        ("a.csv", 'question, answer,,\n"One, or two?", 007,,\nquestion,answer,,\nHalf?, NA\n'),
        ("a.tsv", "question\tanswer\nOne, or two?\t007\nHalf?\tNA\n"),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n \r\n")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
    ],
)
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, content):
    assert [record.fields for record in read(tmp_path, name, content)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", 'Title\nquestion,answer\n"two\nlines",1\n\nb,2\n', [3, 6]),
        ("a.jsonl", "\n{}\n\n{}", [2, 4]),
        ("a.json", '[\n {\n "a": 1\n },\n {}\n]', [2, 5]),
    ],
)
def test_a_record_knows_its_line(tmp_path, name, content, lines):
    origins = [record.origin for record in read(tmp_path, name, content)]
    assert origins == [f"{tmp_path / name}, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{}\n{"a": \n', "a.jsonl, line 2 is not valid JSON"),
        ("a.jsonl", "{}\n[1]\n", "line 2: a record must be an object"),
        ("a.jsonl", '{"a": 1, "a": 2}', "same key twice"),
        ("a.jsonl", "[" * 50_000, "line 1 is not valid JSON"),
        ("a.json", "[{},\n{}", "line 2 is not valid JSON"),
        ("a.json", "[{}]\n[{}]", "line 2 .*Extra data"),
        ("a.csv", "question,answer\nOne, or two?,1\n", "line 2: the row has 3 cell"),
        ("a.csv", CSV + "Two rows in all\n", "line 4: the row has 1 cell"),
        ("a.csv", 'question,answer\n"open,1\nb,2\n', "line 2: .*must end with one"),
        ("a.csv", "question,Answer,answer\n", "two columns are named 'answer'"),
        ("a.csv", "question;answer\nHalf of 7?;3,5\n", "line 2: .*'3,5' is ambiguous"),
        ("a.csv", CSV.encode("utf-16"), "Save it again as UTF-8"),
        ("a.csv", "question\ncafé".encode("cp1252"), "Save it again as UTF-8"),
        ("a.parquet", CSV, "as Parquet"),
        ("a.xlsx", "", "ends in .jsonl"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.csv: No such file"):
        list(read_records(tmp_path / "absent.csv"))


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_LINES", "MAX_RECORD"])
def test_a_file_past_a_limit_is_refused_before_its_first_record(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(records, limit, 1)
    (tmp_path / "a.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match="limit"):
        next(read_records(tmp_path / "a.jsonl"))


def test_a_record_with_a_list_of_objects_stays_one_record(tmp_path):
    row = {"question": "Which?", "items": [{"name": "pen"}]}
    assert [record.fields for record in read(tmp_path, "a.json", json.dumps([row]))] == [row]


def test_a_usual_name_in_a_cell_is_not_the_header(tmp_path):
    first, _ = read(tmp_path, "a.csv", 'kind,text\nquestion,"a\nanswer\nb"\nx,y\n')
    assert first.fields == {"kind": "question", "text": "a\nanswer\nb"}


def test_parquet_gives_plain_json(tmp_path):
    import pyarrow
    import pyarrow.parquet

    row = {"a": "007", "b": decimal.Decimal("1.50"), "c": [datetime.date(2024, 1, 2)], "d": b"x"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (record,) = read_records(tmp_path / "a.parquet")
    assert record.fields == {"a": "007", "b": "1.50", "c": ["2024-01-02"], "d": "x"}
    assert record.origin.endswith("a.parquet, row 1")


CELLS = st.text('ab1 ,;\t|"\n\\é\u2028', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("question", "solution"), *rows])
    found = read(tmp_path_factory.getbasetemp(), "written.csv", text.getvalue())
    assert [tuple(record.fields.values()) for record in found] == rows


@given(st.text('{}[]",:; \n\r\x00a1'), st.sampled_from(["csv", "json", "jsonl"]))
def test_any_text_gives_records_or_a_message(tmp_path_factory, text, suffix):
    try:
        found = read(tmp_path_factory.getbasetemp(), f"any.{suffix}", text)
    except UserError as error:
        assert f"any.{suffix}, line" in str(error)
    else:
        assert all(isinstance(record.fields, dict) for record in found)
