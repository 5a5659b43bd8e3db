import dataclasses
import json
import shlex
import subprocess
import sys

import pytest

from reasonjax.bench.counts import Counts, model_flops
from reasonjax.bench.hardware import parse_pod
from reasonjax.bench.plan import plan
from reasonjax.bench.rollout_costs import RolloutModel
from reasonjax.bench.workload import Workload
from reasonjax.cli import main
from reasonjax.config import parse_flags
from reasonjax.hub.cards import read_card
from reasonjax.methods.grpo import GrpoSettings
from reasonjax.methods.sft import SftSettings
from reasonjax.nn.fit import choose_rollout_layout, valid_layouts
from reasonjax.nn.spec import ModelSpec
from reasonjax.sharding.layout import Layout

SPEC = ModelSpec(
    vocab_size=1000,
    width=64,
    layers=2,
    heads=8,
    kv_heads=4,
    head_dim=8,
    mlp_width=128,
    context=4096,
)
MATRICES = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64)  # query and out, key and value, MLP
TABLE, NORMS = 1000 * 64, 5 * 64
# Each group is 64 + 2 * 96 = 256 tokens and 194 terms, and fills one row.
WORK = Workload(prompts_per_step=4, group_size=2, prompt_tokens=64, max_tokens=97, row_length=256)
LONG_WORK = Workload(prompts_per_step=64, group_size=16, max_tokens=16384, prompt_tokens=8192)
DEPTH = (64 * 32 + 192 * (64 + 97 / 2)) / 256  # the tokens that a token sees, on average
ATTENTION = 2 * 4 * 64  # operations for each token seen: two layers of two products


def estimate(layout, rollout=None, tpu="v6e-4", slices=1, **changes):
    work = dataclasses.replace(WORK, **changes)
    estimates = plan(SPEC, parse_pod(tpu, slices), work, rollout or layout)
    return next(one for one in estimates if one.layout == layout)


def phase(estimate, name):
    return next(one for one in estimate.phases if one.name == name)


def traffic(estimate, name):
    return {one.name: one.bytes_per_chip for one in phase(estimate, name).traffic}


def plan_json(capsys, *flags):
    main(["plan", *flags, "--json"])
    return json.loads(capsys.readouterr().out)


def test_state_is_split_by_all_but_the_data_axis():
    kinds = estimate(Layout(data=2, fsdp=2), Layout(tensor=4)).bytes_by_kind
    weights = 4 * ((MATRICES + TABLE) // 2 + NORMS)
    assert (kinds["weights"], kinds["optimiser"]) == (weights, 2 * weights)
    assert kinds["gradients"] == 2 * weights  # the accumulator, and its sum over `data`
    assert kinds["reference"] == 2 * (MATRICES + TABLE) // 2 + 4 * NORMS
    assert kinds["rollout_weights"] == 2 * (MATRICES + TABLE) // 4 + 4 * NORMS


def test_gradients_accumulate_in_place():
    kinds = estimate(Layout(fsdp=4), prompts_per_step=8).bytes_by_kind
    assert kinds["gradients"] == kinds["weights"]


def test_lora_has_no_reference_and_a_small_optimiser():
    kinds = estimate(Layout(data=4), lora_rank=2).bytes_by_kind
    adapters = 2 * 2 * (2 * (64 + 64) + 2 * (32 + 64) + 3 * (128 + 64))
    assert kinds["weights"] == 4 * (MATRICES + TABLE + NORMS + adapters)
    assert (kinds["optimiser"], kinds["reference"]) == (8 * adapters, 0)


def test_the_pool_follows_the_work_up_to_its_share_of_free_memory():
    # A small job gets the engine's smallest pool: layers x (key, value) x 16 x 2 bytes a token.
    kinds = estimate(Layout(data=2, tensor=2)).bytes_by_kind
    assert kinds["kv_cache"] == 2**14 * (2 * 2 * 16 * 2)
    best = plan(read_card("qwen3-8b").spec, parse_pod("v6e-64"), LONG_WORK)[0]
    kinds = best.bytes_by_kind
    held = sum(kinds[name] for name in ("weights", "optimiser", "reference", "rollout_weights"))
    assert kinds["kv_cache"] == pytest.approx(0.85 * (0.9 * 2**35 - held), rel=1e-3)
    assert best.engine["preemptions"] > 0
    assert best.engine["mean_batch_size"] < best.engine["slots"]


def test_a_pool_too_small_for_one_sequence_does_not_fit():
    spec = dataclasses.replace(SPEC, context=2**24, head_dim=128, layers=8)
    work = dataclasses.replace(WORK, max_tokens=1_700_000)  # 25.9 GiB, of a pool of 24.4
    rollout = RolloutModel(Counts(spec, 0), work, Layout(), parse_pod("v6e-1"))
    assert not rollout.estimate_cost(0).is_feasible


def test_long_tailed_lengths_take_as_many_steps_as_the_longest():
    changes = {"prompts_per_step": 64, "max_tokens": 2000}
    tailed = estimate(Layout(data=4), mean_tokens=400, **changes)
    assert tailed.tokens_per_second * tailed.step_seconds == pytest.approx(128 * 400)
    assert tailed.engine["decode_steps"] == 2000
    assert tailed.engine["mean_batch_size"] == pytest.approx(32 * 400 / 2000, rel=0.01)
    assert tailed.step_seconds < estimate(Layout(data=4), **changes).step_seconds


def test_the_rollout_layout_is_the_fastest_of_all():
    spec, pod, layout = read_card("qwen3-4b").spec, parse_pod("v6e-8"), Layout(fsdp=8)
    work = Workload(prompts_per_step=32, max_tokens=4096, mean_tokens=1500)

    def get_estimate(rollout):
        return next(one for one in plan(spec, pod, work, rollout) if one.layout == layout)

    estimates = map(get_estimate, valid_layouts(spec, 8))
    assert get_estimate(None).step_seconds == min(one.step_seconds for one in estimates if one.fits)


@pytest.mark.parametrize(
    ("card", "tpu", "tensor"),
    [("qwen2.5-0.5b", "v6e-8", 1), ("qwen3-8b", "v6e-64", 8), ("llama3.1-70b", "v6e-256", 8)],
)
def test_the_default_rollout_layout_fits_and_is_nearly_the_plans_best(card, tpu, tensor):
    spec, pod = read_card(card).spec, parse_pod(tpu)
    work, training = Workload(max_tokens=4096, row_length=4096), Layout(fsdp=pod.devices)
    default = choose_rollout_layout(spec, training, 32e9)
    assert default == Layout(data=pod.devices // tensor, tensor=tensor)
    chosen, best = (
        next(one for one in plan(spec, pod, work, rollout) if one.layout == training)
        for rollout in (default, None)
    )
    assert chosen.fits
    assert chosen.step_seconds < 1.1 * best.step_seconds


def test_the_default_rollout_layout_is_the_training_layout_if_no_copy_fits():
    training = Layout(fsdp=64)  # 15 GB of state, and 18 GB of weights at tensor=8
    assert choose_rollout_layout(read_card("llama3.1-70b").spec, training, 32e9) == training


def test_the_peak_is_the_state_and_the_larger_half():
    one = estimate(Layout(fsdp=4))
    state, update, rollout = (
        sum(list(one.bytes_by_kind.values())[at : at + 3]) for at in (0, 3, 6)
    )
    assert one.bytes_per_chip == state + max(update, rollout)
    assert one.update_bytes_per_chip == state + update


def test_a_chip_with_two_devices_holds_two_shares():
    two, one = (estimate(Layout(fsdp=4), tpu=name) for name in ("tpu7x-4", "v6e-4"))
    assert two.bytes_per_chip == 2 * one.bytes_per_chip
    ratio = (phase(e, "gradients").seconds_by_resource["compute"] for e in (two, one))
    assert next(ratio) / next(ratio) == pytest.approx(918 / (2307 / 2))


def test_update_operations():
    # Five passes with the reference's, less the repeat of `down`; six through the output matrix.
    per_token = 2 * (5 * MATRICES - 2 * 128 * 64) + 5 * ATTENTION * DEPTH
    flops = 256 * per_token + 256 * 2 * 6 * TABLE
    seconds = phase(estimate(Layout(fsdp=4)), "gradients").seconds_by_resource
    assert seconds["compute"] == pytest.approx(flops / 918e12)


def test_model_operations_leave_out_padding_and_repeats():
    forward = 4 * (256 * (2 * MATRICES + ATTENTION * DEPTH) + 194 * 2 * TABLE)
    assert model_flops(Counts(SPEC, 0), WORK) == pytest.approx(5 * forward)
    one = estimate(Layout(fsdp=4))
    assert one.mfu == pytest.approx(5 * forward / one.step_seconds / (4 * 918e12))


def test_decoding_reads_the_weights_and_the_cache_for_every_token():
    decode = phase(estimate(Layout(data=4)), "decode")
    # Two sequences with 64 to 160 keys, and on average half of a page of 128 is empty.
    read = 2 * (MATRICES + TABLE) + 2 * (112 + 63.5) * (2 * 2 * 32 * 2)
    assert (decode.bound, decode.traffic) == ("memory", [])
    assert decode.seconds == pytest.approx(97 * read / 1638e9)


def test_decoding_reads_a_shared_prompt_once_for_each_tile():
    short, long = (
        phase(estimate(Layout(data=4), group_size=16, prompt_tokens=length), "decode")
        for length in (1, 1025)
    )
    seconds = long.seconds_by_resource["memory"] - short.seconds_by_resource["memory"]
    assert seconds == pytest.approx(97 * (16 // 8) * 1024 * (2 * 2 * 32 * 2) / 1638e9)


def test_fsdp_gathers_weights_on_every_pass_and_for_every_decoded_token():
    one = estimate(Layout(fsdp=4))
    assert traffic(one, "gradients") == {
        "all-gather weights": 3 / 4 * 2 * (3 * MATRICES + 4 * TABLE),
        "reduce-scatter gradients": 3 / 4 * 2 * (MATRICES + 2 * TABLE),
    }
    assert traffic(one, "decode") == {"all-gather weights": 97 * 3 / 4 * 2 * (MATRICES + 2 * TABLE)}
    assert traffic(one, "reshard") == {}


def test_changing_layout_sends_every_matrix_to_every_device():
    one = estimate(Layout(fsdp=4), Layout(data=2, tensor=2))
    assert traffic(one, "reshard") == {"all-gather weights": 3 / 4 * 2 * (MATRICES + TABLE)}
    assert one.bytes_by_kind["reshard_scratch"] == one.bytes_by_kind["reference"] + 2 * TABLE


def test_tensor_and_sequence_shards_exchange_activations():
    # Four micro-batches of one row; seven sums and four exchanges in each of two layers.
    moved = traffic(estimate(Layout(sequence=2, tensor=2)), "gradients")
    assert moved["all-reduce activations"] == 4 * 2 * 7 * (128 * 64 * 2)
    assert moved["all-gather keys and values"] == 4 * 2 * 4 * (128 * 32 * 2)


def test_only_gradients_cross_slices():
    one = estimate(Layout(data=2, fsdp=2), tpu="v6e-2", slices=2)
    (across,) = (t for p in one.phases for t in p.traffic if t.name == "all-reduce across slices")
    assert across.bytes_per_chip == 4 * ((MATRICES + TABLE) / 2 + NORMS)  # float32, once a step
    assert across.seconds == pytest.approx(across.bytes_per_chip / 6.25e9)
    assert all(one.layout.data % 3 == 0 for one in plan(SPEC, parse_pod("v6e-4", 3), WORK))


def test_json_ranks_every_valid_layout(capsys):
    ranked = plan_json(capsys, "--model", "qwen3-8b", "--tpu", "v6e-256")
    # 256 = 2^8 over four axes, with tensor at most 8 for the model's 8 key-value heads.
    assert len({one["layout"] for one in ranked}) == len(ranked) == 45 + 36 + 28 + 21
    fitting = [one["step_seconds"] for one in ranked if one["fits"]]
    assert fitting == sorted(fitting) == [one["step_seconds"] for one in ranked[: len(fitting)]]
    assert {one["figures"] for one in ranked} == {"estimated"}
    # 8.19 billion weights take 33 GB in float32 alone.
    (whole,) = (one for one in ranked if one["layout"] == "data=256")
    assert not whole["fits"]
    assert whole["bytes_by_kind"]["weights"] == 4 * 8_190_735_360
    assert "fsdp" not in ranked[0]["rollout_layout"]


@pytest.mark.parametrize(
    ("flag", "kind"), [("--rollout", GrpoSettings), ("--no-rollout", SftSettings)]
)
def test_train_accepts_the_flags_it_is_given(capsys, flag, kind):
    best = plan_json(capsys, "--model", "qwen3-4b", "--tpu", "v6e-8", "--lora-rank", "8", flag)[0]
    settings = parse_flags(kind, shlex.split(best["flags"]), "train")
    assert (settings.layout, settings.rollout_layout) == (best["layout"], best["rollout_layout"])
    assert (settings.lora_rank, settings.row_length) == (8, 8192)


def test_the_table_says_that_it_estimates_and_what_to_run(capsys):
    main(["plan", "--model", "qwen3-4b", "--tpu", "v6e-8"])
    output = capsys.readouterr().out
    assert "Every figure is an estimate" in output
    assert "reasonjax train grpo --model qwen3-4b --layout" in output
    main(["plan", "--model", "llama3.1-70b", "--tpu", "v5e-4"])
    assert "No layout fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model qwen3-8", "Did you mean 'qwen3-8b'"),
        ("--model tiny", "context of 512"),
        ("--model small --max-tokens 0", "--max-tokens is 0"),
        ("--model small --mean-tokens 2000", "--mean-tokens is 2000"),
        ("--model small --row-length 99999999999", "at most"),
    ],
)
def test_mistakes_exit_with_their_cause(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--tpu", "v6e-8", *flags.split()])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "rate", "mfu"), [("llama3.1-8b", 7207, 0.4546), ("llama3.1-70b", 960, 0.5033)]
)
def test_operations_agree_with_maxtexts_published_figures(model, rate, mfu):
    # Tokens a second on a v6e chip, and MFU. These count the masked half of attention too.
    counts = Counts(read_card(model).spec, 0)
    work = Workload(prompts_per_step=1, prompt_tokens=1, max_tokens=8192, rollout=False)
    per_token = model_flops(counts, work) / 8192 + 3 * counts.attention_flops(4096)
    assert rate * per_token / 918e12 == pytest.approx(mfu, rel=0.002)


def test_help_does_not_import_jax():
    code = "import sys, reasonjax.cli.plan, reasonjax.cli.bench; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("name", "tpu"), [("tpu", "v6e-8"), ("8b", "v6e-64"), ("32b", "v6e-256")])
def test_each_reasoner_config_fits_its_slice_with_its_verifier(name, tpu, capsys):
    main(["plan", "--config", f"reasoner-{name}", "--tpu", tpu, "--json"])
    best = json.loads(capsys.readouterr().out)[0]
    assert best["fits"] and best["bytes_by_kind"]["verifier"] > best["bytes_by_kind"]["optimiser"]
