import dataclasses
import json
from random import Random

import numpy as np
import pytest

from reasonjax.cli import main
from reasonjax.errors import UserError
from reasonjax.evaluation.judge import judge
from reasonjax.methods.sft import SftSettings
from reasonjax.methods.turn_by_turn import first_messages
from reasonjax.rewards.well_formed import well_formed
from reasonjax.sampler import Sampling, scripts
from reasonjax.sampler.conversation import converse
from reasonjax.scorers import Attempt
from reasonjax.tasks.demonstrations import encode_pieces, of_dialogue, trace
from reasonjax.tasks.dialogues import agreement
from reasonjax.tasks.dialogues.task import dialogues
from reasonjax.tasks.dialogues.writer import KINDS
from reasonjax.tasks.load import load_task
from reasonjax.tasks.settings import DataSettings
from reasonjax.text.markers import MARKERS
from reasonjax.text.tokenizer import train_tokenizer
from reasonjax.verifiers import consistency
from tests import scripted, tiny

TASK = dialogues(60)


@pytest.fixture(scope="module")
def model():
    tokenizer = train_tokenizer([one.solution for one in TASK.train], 700).with_words(MARKERS)
    return dataclasses.replace(tiny.model(), tokenizer=tokenizer)


def play(model, task, problem, texts):
    pieces = [text if text.endswith("<</action>>") else f"{text}$" for text in texts]
    script = converse(scripts.Reply(model, [1]), task.episode(problem), Sampling(200))
    completion = scripted.play(script, model.tokenizer, pieces)
    return Attempt(problem, completion, judge(task, [problem], [[completion]])[0][0])


def targets(problem, key="target"):
    return [turn[key] for turn in problem.columns["turns"]]


@pytest.mark.parametrize("calls", ["action", "json"])
def test_playing_the_targets_completes_the_task_with_the_ids_of_sft(model, calls):
    task = dialogues(20, calls)
    assert {one.stratum for one in task.train} == set(KINDS)
    for problem in task.train:
        attempt = play(model, task, problem, targets(problem))
        sampled = attempt.completion.tokens.tolist(), attempt.completion.given.tolist()
        assert sampled == encode_pieces(model.tokenizer, of_dialogue(problem))
        assert attempt.correct and well_formed([attempt])[0].value == 1
        assert play(model, task, problem, targets(problem, "reference")).correct


def test_no_training_dialogue_does_a_held_out_job():
    trained, held_out = (
        [{tuple(record[1:3]) for record in json.loads(one.answer)} for one in side]
        for side in (dialogues(1000).train, [p for p in TASK.held_out if p.stratum == "plan"])
    )
    assert set().union(*trained).isdisjoint(set().union(*held_out))


def test_claiming_success_or_changing_a_value_completes_nothing(model):
    for problem in TASK.train[:10]:
        said = [text for text in targets(problem) if not text.endswith("<</action>>")]
        assert not play(model, TASK, problem, said).correct
    problem = TASK.train[0]
    (_, _, amount, *_), *_ = json.loads(problem.answer)
    wrong = [
        text.replace(f": {amount}\n", f": {int(amount) % 9 + 1}\n") for text in targets(problem)
    ]
    assert not play(model, TASK, problem, wrong).correct


def test_the_reward_is_format_plus_the_product_of_agreements(model, monkeypatch):
    monkeypatch.setattr(
        consistency, "agreement", lambda model, pairs: [0.9, 0.8, 0.5, 1.0][: len(pairs)]
    )
    problem, score = TASK.train[0], consistency.consistency_scorer(model)
    whole = play(model, TASK, problem, targets(problem))
    assert well_formed([whole])[0].value + score([whole])[0].value == pytest.approx(1.36)
    assert score([play(model, TASK, problem, targets(problem)[1:])])[0].value == 0
    assert len(targets(first_messages(problem, 1))) == 2


def test_the_simulator_accepts_rewording_and_nothing_else():
    random, counts = Random(0), dict.fromkeys(agreement.VARIANTS, 0)
    for turn in (turn for problem in TASK.train for turn in problem.columns["turns"]):
        assert agreement.first_difference(turn, turn["reference"]) is None
        assert agreement.first_difference(turn, turn["target"] + "!") == len(turn["target"])
        for kind, vary in agreement.VARIANTS.items():
            if text := vary(turn, random):
                counts[kind] += 1
                assert (agreement.first_difference(turn, text) is None) == (kind == "reworded")
    assert min(counts.values()) > 20


def test_a_written_file_is_marked_generated_and_reads_back(tmp_path):
    main(["dialogues", str(tmp_path / "a.jsonl"), "--size", "60"])
    assert all(one["generated"] for one in tiny.read_lines(tmp_path / "a.jsonl"))
    read = load_task(SftSettings(data=str(tmp_path / "a.jsonl")), hold_out=0).train
    assert [(one.prompt, one.answer) for one in read] == [(p.prompt, p.answer) for p in TASK.train]
    with pytest.raises(UserError, match="holds dialogues"):
        load_task(DataSettings(data=str(tmp_path / "a.jsonl")))


def test_a_recorded_dialogue_replays_its_observations_and_must_have_them(tmp_path, model):
    turns = [
        {"user": "Hi", "target": "<<action>> A<</action>>"},
        {"observation": "seen", "target": "B"},
    ]
    (tmp_path / "a.jsonl").write_text(json.dumps({"turns": turns}))
    task = load_task(SftSettings(data=str(tmp_path / "a.jsonl")), hold_out=0)
    assert task.episode(task.train[0]).act("") == "seen" and task.train[0].answer is None
    (tmp_path / "a.jsonl").write_text(json.dumps({"turns": turns[:1]}))
    with pytest.raises(UserError, match="line 1, turn 1: an observation must follow"):
        load_task(SftSettings(data=str(tmp_path / "a.jsonl")))


def test_a_slip_in_a_trace_is_corrected_and_not_imitated(model):
    pieces = trace("3+4=7\n7-2=5\n#### 5", "<<think>>", "<</think>>", 1, Random(0))
    tokens, given = map(np.array, encode_pieces(model.tokenizer, pieces))
    taught, slip = (model.tokenizer.decode(tokens[mask].tolist()) for mask in (~given, given))
    assert taught.replace("Wait, no.\n", "") == "<<think>>3+4=7\n7-2=5\n<</think>>#### 5"
    assert slip[:4] in ("3+4=", "7-2=") and slip not in taught
