"""What a step collects under each choice. The sampler is replaced by scripted answers."""

import dataclasses

import jax
import numpy as np
import pytest

from reasonjax import forward
from reasonjax.errors import UserError
from reasonjax.loop import Step
from reasonjax.loop.steps import learn
from reasonjax.methods.grpo import GrpoSettings, grpo
from reasonjax.methods.grpo.credit import segment_advantages
from reasonjax.rewards.combine import Part
from reasonjax.sampler import Completion
from reasonjax.scorers import Score, correct
from reasonjax.tasks.addition import addition, render
from reasonjax.update import accumulate, initial_state
from tests import tiny
from tests.runs import check_recipe

TASK = dataclasses.replace(addition(size=10), train=[render((1, 2))])
RIGHT, WRONG = "1\n#### 3", "1\n22\n#### 4"


@pytest.fixture
def collected(monkeypatch):
    """Collect one step, in which the sampler gives each round's groups of texts in turn."""

    def run(*rounds, scorers=None, reference=0, **changes):
        model, left = tiny.model(), iter(rounds)

        def completion(text):
            tokens = np.array(model.tokenizer.response(text))
            return Completion(tokens, np.full(len(tokens), -3.0), text, "end")

        def generate(*_, **__):
            return [list(map(completion, group)) for group in next(left)]

        monkeypatch.setattr("reasonjax.replies.generate", generate)
        shape = {"prompts_per_step": len(rounds[0]), "group_size": len(rounds[0][0])}
        settings = GrpoSettings(**{"kl": 0, "max_tokens": 16} | shape | changes).resolved(
            TASK, 0.01
        )
        method = grpo(model, TASK, scorers or {"correct": correct}, settings)
        step = Step(0, jax.random.key(0), model, tiny.model(reference))
        run.model, run.method, run.settings = model, method, settings
        return method.collect(step)

    return run


def fixed(*values):
    return lambda attempts: [v if isinstance(v, Score) else Score(v) for v in values]


def advantages(experience):
    return [one.values["advantage"] for one in experience.updates[0]]


def test_step_rewards_reach_the_tokens_of_their_step_and_those_before(collected):
    scorers = {"prm": fixed(Score(1, (1, 1)), Score(0, (1, 0, 0)))}
    right, wrong = advantages(collected([[RIGHT, WRONG]], scorers=scorers, supervision="process"))
    assert right == pytest.approx([1.633] * 2 + [0.816] * (len(right) - 2), abs=1e-3)
    assert wrong == pytest.approx(
        [-1.633] * 2 + [-2.449] * 3 + [-1.225] * (len(wrong) - 5), abs=1e-3
    )


def test_an_outcome_reward_joins_the_last_step(collected):
    scorers = {"prm": fixed(Score(0, (0, 0)), Score(0, (0, 0, 0))), "correct": correct}
    options = {"scorers": scorers, "supervision": "process"}
    right, wrong = advantages(collected([[RIGHT, WRONG]], **options, baseline="centred"))
    assert [right[0], right[-1], wrong[0], wrong[-1]] == pytest.approx([0.6, 0.8, -0.6, -0.2])
    right, wrong = advantages(collected([[RIGHT, WRONG]], **options, combine="normalised"))
    assert right == pytest.approx(1, abs=1e-4) and wrong == pytest.approx(-1, abs=1e-4)


def test_one_step_is_ordinary_grpo(collected):
    scorers, group = {"prm": fixed(*(Score(v, (v,)) for v in (1, 0, 0, 0)))}, [["1"] * 4]
    found = advantages(collected(group, scorers=scorers, supervision="process"))
    assert found == pytest.approx([1.732] + [-0.577] * 3, abs=1e-3)
    with pytest.raises(UserError, match="scores steps"):
        collected(group, supervision="process")


def test_scale_matters_to_a_sum_and_not_to_separately_normalised_rewards(collected):
    def of(scale, **options):
        scorers = {"a": fixed(scale, 0, 0), "b": fixed(0, 1, 3)}
        return advantages(collected([["1"] * 3], scorers=scorers, **options))

    assert of(1, combine="normalised") == pytest.approx(of(100, combine="normalised"), abs=1e-4)
    assert of(1) != pytest.approx(of(100), abs=0.1)
    assert of(1, reward=("a", "b"), reward_weight=(100, 1)) == pytest.approx(of(100))


def test_a_convincing_wrong_answer_ranks_below_a_doubted_right_one(collected):
    options = {"scorers": {"model": fixed(-9, 2, 9, 2)}, "combine": "outrank"}
    found = advantages(collected([[RIGHT, RIGHT, WRONG, WRONG]], **options))
    assert np.argsort(found).tolist() == [3, 2, 0, 1]


def test_long_answers_lose_reward_inside_the_cushion(collected):
    experience = collected([["1", "1" * 13]], length_cushion=4, baseline="centred")
    assert advantages(experience) == [0.25, -0.25]
    assert experience.metrics["reward/over-length"] == -0.25


def test_dynamic_sampling_fills_the_batch_and_logs_the_unfiltered_accuracy(collected):
    first, second = [[RIGHT, RIGHT], [RIGHT, WRONG]], [[WRONG, WRONG], [WRONG, RIGHT]]
    experience = collected(first, second, dynamic_sampling=True)
    assert advantages(experience) == pytest.approx([1, -1, -1, 1], abs=1e-4)
    assert (experience.metrics["sampling_rounds"], experience.metrics["accuracy"]) == (2, 0.75)
    hopeless = collected(*[[[WRONG, WRONG]]] * 2, dynamic_sampling=True, sampling_rounds=2)
    assert hopeless.updates == [] and "teaches nothing" in hopeless.warning


def test_prompts_are_chosen_by_pass_rate(collected):
    groups = [[RIGHT] * right + [WRONG] * (8 - right) for right in (1, 2, 5, 6)]
    options = {"min_pass_rate": 0.25, "max_pass_rate": 0.625, "sampling_rounds": 1}
    found = np.reshape(advantages(collected(groups, **options)), (-1, 8))
    assert (found > 0).sum(axis=1).tolist() == [2, 5]


def test_rloo_takes_the_kl_off_the_reward(collected):
    options = {"baseline": "leave-one-out", "normaliser": "sum", "kl_estimator": "reward"}
    experience = collected([[RIGHT, WRONG]], kl=0.03, reference=1, **options)
    [examples] = experience.updates
    right, wrong = (-3.0 * len(q) - q.sum() for q in forward.logprobs(tiny.model(1), examples))
    gap = (1 - 0.03 * right) - (0 - 0.03 * wrong)
    assert advantages(experience) == pytest.approx([gap, -gap], abs=1e-5)
    assert [one.values["weight"] for one in examples] == [0.5, 0.5]


def test_later_updates_are_measured_against_the_policy_that_sampled(collected):
    groups = [[RIGHT, WRONG], [WRONG, RIGHT]]
    experience = collected(groups, updates=2, epochs=2, clip=0.01)
    assert ["old_logprob" in batch[0].values for batch in experience.updates] == [0, 1, 1, 1]
    for batch in experience.updates:
        assert sum(one.values["weight"] * len(one.parent) for one in batch) == pytest.approx(1)
    model, method = collected.model, collected.method
    unchanged = model.pack(experience.updates[1])
    assert (
        accumulate(model.params, None, unchanged, method.loss, model.mesh).measures["clipped"] == 0
    )
    state = initial_state(model.params, model.mesh, with_reference=False)
    state, metrics = learn(model, state, method, experience, collected.settings, 0)
    assert state.moments.count == 4 and metrics["clipped"] > 0.5


def test_the_reference_pass_started_before_grading_gives_the_same_gradient(collected):
    experience = collected([[RIGHT, WRONG], ["2", "33"]], kl=0.5, reference=1, row_length=1)
    model, loss = collected.model, collected.method.loss
    [batch], [states] = model.pack(experience.updates[0]), experience.reference_states
    sums = [
        accumulate(model.params, tiny.model(1).params, [one], loss, model.mesh)
        for one in (batch, batch._replace(reference_states=states))
    ]
    tiny.assert_trees_close(*sums)
    assert sums[0].measures["kl"] > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_weight": (1, 2)}, "one --reward-weight for each"),
        ({"min_pass_rate": 0.3, "max_pass_rate": 0.35}, "No group of 8"),
        ({"updates": 9}, "lower --updates"),
        ({"kl": 0, "reference_every": 5}, "no reference"),
        ({"length_cushion": 9, "max_tokens": 8}, "at most --max-tokens"),
    ],
)
def test_choices_that_conflict_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        GrpoSettings(**changes)


def test_a_refreshed_reference_survives_a_resume_under_lora(tmp_path, monkeypatch):
    (tmp_path / "r.py").write_text("def size(completions): return list(map(len, completions))")
    command = f"grpo --model {tiny.write_card(tmp_path)} --data addition:size=50 --steps 5 "
    command += f"--reward {tmp_path}/r.py:size --max-tokens 8 --eval-size 0 --learning-rate 0.01 "
    command += "--lora-rank 2 --reference-every 2 --prompts-per-step 2 --group-size 4"
    check_recipe(command.split(), tmp_path, monkeypatch, die_after=3)
    lines = tiny.read_lines(tmp_path / "straight/metrics.jsonl")
    assert [line["kl"] > 1e-5 for line in lines] == [False, True, False, True, False]


def test_a_segment_is_set_against_those_in_its_place():
    agreements = Part(np.array([[[1.0, 0.0], [0.0, 1.0], [0.5, 0.0]]]), by_step=True)
    parts = {"consistency": agreements, "format": Part(np.array([[[1.0], [1.0], [0.0]]]), 3)}
    found = segment_advantages(parts, np.array([[2, 2, 1]]), np.ones((1, 3), bool), "centred")
    np.testing.assert_allclose(found, [[[1.5, 0.5], [0.5, 1.5], [-2, -2]]])
