import dataclasses
import json
from typing import get_args

import jax
import numpy as np
import pytest

from reasonjax.cli import main
from reasonjax.evaluation.settings import BY_STEP, SearchOptions, Strategy
from reasonjax.model import load_model, with_heads
from reasonjax.sampler import Sampling
from reasonjax.search import Searcher, Verifier, grow, search
from reasonjax.search.verifier import perfect
from reasonjax.tasks.chain import chain
from reasonjax.verifiers.load import load_scorer
from tests import tiny
from tests.runs import train_apart

DATA = "chain:terms=3,size=500"


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    """A model that is right about half the time, with checkpoints on the way."""
    folder = tmp_path_factory.mktemp("solver")
    flags = f"--data {DATA} --steps 2000 --until-accuracy 0.4 --learning-rate 5e-3 "
    flags += "--eval-size 0 --keep-checkpoints "
    flags += f"--checkpoint-every 100 --model {tiny.write_card(folder)}"
    train_apart(["sft", *flags.split()], folder / "run")
    return str(folder / "run")


@pytest.fixture(scope="module")
def searcher(solver):
    task, model = chain(range(3, 4), 500), tiny.on_one_device(load_model(solver))
    return Searcher(
        model, task, Sampling(task.max_tokens), jax.random.key(0), Verifier(perfect(task))
    )


@pytest.fixture(scope="module")
def guided(searcher):
    head = np.random.default_rng(0).normal(0, 0.2, (3, searcher.model.params.spec.width))
    prm = with_heads(searcher.model, {"score": head}, "prm")
    return dataclasses.replace(searcher, verifier=Verifier(load_scorer(prm), prm))


def accuracy(found):
    return np.mean([one.chosen.correct for one in found])


def candidates(found):
    return [[one.completion.tokens.tolist() for one in own.candidates] for own in found]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [name for name in get_args(Strategy) if name != "majority"])
def test_with_a_perfect_verifier_every_search_at_least_matches_greedy(searcher, strategy):
    problems = searcher.task.held_out[:64]
    greedy = dataclasses.replace(searcher, sampling=Sampling(searcher.task.max_tokens, 0))
    floor = accuracy(search(greedy, problems, "majority", 1))
    assert 0.1 < floor < 0.9
    assert accuracy(search(searcher, problems, strategy, 16)) >= floor


def test_lookahead_0_is_beam_search_and_each_further_step_is_charged(guided):
    def run(strategy, steps):
        searcher = dataclasses.replace(guided, options=SearchOptions(lookahead=steps))
        return search(searcher, guided.task.held_out[:4], strategy, 4)

    beam, none, some = run("beam", 3), run("lookahead", 0), run("lookahead", 1)
    assert candidates(beam) == candidates(none) and [a.cost for a in beam] == [a.cost for a in none]
    assert sum(one.cost.tokens for one in some) > sum(one.cost.tokens for one in beam)


@pytest.mark.parametrize(
    "strategy", ["beam", *(pytest.param(name, marks=pytest.mark.slow) for name in BY_STEP[1:])]
)
def test_cached_search_gives_the_result_of_recomputing_each_prefix(guided, strategy):
    cached, plain = (
        search(dataclasses.replace(guided, cached=flag), guided.task.held_out[:4], strategy, 4)
        for flag in (True, False)
    )
    assert candidates(cached) == candidates(plain)
    for ours, theirs in zip(cached, plain, strict=True):
        assert ours.chosen.completion.text == theirs.chosen.completion.text
        np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-5)


def test_a_beam_samples_n_steps_after_its_best_quarter(guided, monkeypatch):
    rounds, expand = [], grow.Grower.expand

    def watched(self, parents):
        rounds.append((parents, expand(self, parents)))
        return rounds[-1][1]

    monkeypatch.setattr(grow.Grower, "expand", watched)
    [found] = search(guided, guided.task.held_out[:1], "beam", 16)
    (_, first), (parents, _), *_ = rounds
    best = sorted((node.score for node in first), reverse=True)[:4]
    assert len(first) == 16 and sorted(node.score for node in parents) == sorted(best * 4)
    drawn = sum(len(node.tokens) - len(node.parent.tokens) for _, own in rounds for node in own)
    assert found.cost.tokens == drawn
    path = [row["step"] for row in found.tree if row["chosen"]]
    assert "\n".join(path).strip() == found.chosen.completion.text.strip()


@pytest.mark.slow
def test_the_commands(solver, tmp_path, capsys):
    def run(command):
        main([*command.split(), "--model", solver, "--json", "--layout", "data=8"])
        return json.loads(capsys.readouterr().out)

    asked = f"--data {DATA} --eval-size 8"
    found = run(f"eval {asked} --search mcts --verifier checker --out {tmp_path / 'a'}")["results"]
    assert found["mcts"]["n"] == 8 and "Search tree" in (tmp_path / "a/report.html").read_text()

    flags = f"--verifier checker --search weighted --larger {solver} --budgets 2 --budgets 8"
    found = run(f"scale budget {asked} {flags} --think-budgets 0 --out {tmp_path / 'b'}")["results"]
    assert found["weighted"]["flops"] == pytest.approx(
        found["larger model, majority"]["flops"], rel=0.1
    )
    assert {"compute-optimal", "thinking, 0 tokens", "search, at the larger model's cost"} < set(
        found
    )

    found = run(f"scale checkpoints {asked} --out {tmp_path / 'c'}")["results"]
    early, late = (found[f"step {step}"]["training_flops"] for step in (100, 200))
    assert late == pytest.approx(2 * early, rel=0.01)

    answer = run("generate --think-budget 6 --max-tokens 9 3+4-2")
    assert answer["text"].startswith("####") and answer["thought_tokens"] <= 6
    assert run("generate --search majority --max-tokens 20 3+4-2")["text"].count("\n") == 2


@pytest.mark.slow
def test_search_feeds_star_and_preferences(solver, tmp_path):
    def train(flags, name):
        shared = f"--model {solver} --data {DATA} --eval-size 0 --steps 1 --out {tmp_path / name}"
        main(["train", *flags.split(), *shared.split(), "--layout", "data=8"])
        return tmp_path / name

    star, searching = (
        "star --no-rationalise --problems-per-round 32",
        "--search beam --search-verifier checker",
    )
    plain, helped = (
        tiny.read_lines(train(flags, name) / "data/round-1.jsonl")
        for name, flags in (("plain", star), ("helped", f"{star} {searching}"))
    )
    assert len(helped) > len(plain) and {one["category"] for one in helped} == {"correct"}
    rankings = tiny.read_lines(
        train(f"dpo --problems 32 {searching}", "dpo") / "data/rankings.jsonl"
    )
    assert rankings and all(set(one["scores"]) == {0, 1} for one in rankings)
