import json

import pytest

from reasonjax.cli import main

RECORDS = [
    {"response": "#### 18", "answer": 18},
    {"response": "It is 17.", "answer": "Twice 9.\n#### 18"},
    {"response": None, "answer": "18"},
    {"completion": "#### 18", "answer": "18", "stop_reason": "length"},
]


def write(folder, records):
    path = folder / "responses.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_json_has_a_line_for_each_record(tmp_path, capsys):
    main(["grade", write(tmp_path, RECORDS), "--json"])
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        {"correct": True, "category": "correct", "extracted": "18"},
        {"correct": False, "category": "wrong", "extracted": "17"},
        {"correct": False, "category": "unparseable", "extracted": None},
        {"correct": False, "category": "truncated", "extracted": None},
    ]


def test_the_table_counts_each_kind_of_failure(tmp_path, capsys):
    main(["grade", write(tmp_path, RECORDS)])
    out = capsys.readouterr().out
    assert all(text in out for text in ("25.0%", "1 wrong", "1 unparseable", "1 truncated"))


def test_a_spreadsheet_is_read_whatever_its_header_case(tmp_path, capsys):
    path = tmp_path / "sheet.csv"
    path.write_text("Response;Answer\r\nIt is 0.5;1/2\r\n", encoding="utf-8-sig")
    main(["grade", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["correct"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "1", "answer": "1"}, "line 2 has no `response`"),
        ({"response": "1"}, "line 2 has no `answer`"),
        ({"response": "1", "answer": " "}, "line 2: the answer is empty"),
        ({"response": ["1", "2"], "answer": "1"}, "line 2: `response` must be one text"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, capsys, record, message):
    with pytest.raises(SystemExit, match="2"):
        main(["grade", write(tmp_path, [RECORDS[0], record]), "--json"])
    out, err = capsys.readouterr()
    assert message in err and out == ""
