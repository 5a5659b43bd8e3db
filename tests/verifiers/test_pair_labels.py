import io
import json

import pytest
from etils import epath

from reasonjax.cli import main
from reasonjax.errors import UserError
from reasonjax.verifiers import pair_labels
from reasonjax.verifiers.judge import Judgement

TEXTS = [(" Plan:\n1. A\n2. B", " Steps:\n1. A\n2. B"), (" Done.", " No."), (" Done.", " ")]


def test_a_judges_unreadable_verdict_labels_nothing(monkeypatch):
    verdicts = [Judgement(verdict, "") for verdict in ("Yes", "No", None)]
    monkeypatch.setattr(pair_labels, "ask", lambda *_: verdicts)
    assert [pair.agrees for pair in pair_labels.by_judge(None, TEXTS)] == [True, False]


def test_a_person_labels_pairs_in_the_labelling_command(tmp_path, monkeypatch):
    asked, answered = (epath.Path(tmp_path / name) for name in ("asked.jsonl", "answered.jsonl"))
    records = (json.dumps(one.record()) for one in pair_labels.as_solutions(TEXTS))
    asked.write_text("\n".join(records))
    with pytest.raises(UserError, match="waiting for labels"):
        pair_labels.by_person(TEXTS, asked, answered)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nn\nn\n"))
    main(["label", str(asked), "--out", str(answered)])
    pairs = pair_labels.by_person(TEXTS, asked, answered)
    assert [(pair.text, pair.agrees) for pair in pairs] == [
        (text, at == 0) for at, (_, text) in enumerate(TEXTS)
    ]
