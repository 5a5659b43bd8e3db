import dataclasses
import json

import numpy as np
import pytest

from reasonjax.bench import devices, inference
from reasonjax.bench.counts import Counts
from reasonjax.bench.devices import Ceilings
from reasonjax.bench.display import show_inference
from reasonjax.bench.hardware import parse_pod
from reasonjax.bench.inference import Roofline, StepRecord, summarize_run
from reasonjax.bench.inference_workloads import InferenceBench, RequestSet, build_requests
from reasonjax.bench.lengths import sample_lengths
from reasonjax.cli import main
from reasonjax.nn.params import Compute
from reasonjax.nn.spec import ModelSpec
from reasonjax.sampler.stats import EngineStats

SIZES = {"vocab_size": 32, "width": 16, "layers": 1, "heads": 2, "kv_heads": 2, "head_dim": 8}
SIZES |= {"mlp_width": 32, "context": 256}
MATRICES, LM_HEAD = 4 * 16 * 16 + 3 * 16 * 32, 32 * 16


@pytest.fixture
def card(tmp_path):
    path = tmp_path / "card.toml"
    path.write_text("[spec]\n" + "".join(f"{name} = {size}\n" for name, size in SIZES.items()))
    return str(path)


def test_lengths_have_the_requested_mean_and_a_long_tail():
    lengths = sample_lengths(1000, 500, 4000)
    assert lengths.mean() == pytest.approx(500, abs=0.5)
    assert (lengths.max(), np.median(lengths) < 350) == (4000, True)
    assert lengths.tolist() == sample_lengths(1000, 500, 4000).tolist() != sorted(lengths)


def test_workloads_share_what_their_names_say():
    settings = InferenceBench(requests=6, group_size=4, prompt_tokens=5, prefix_tokens=3)
    uniform, grouped, shared = (
        build_requests(name, settings, 10**6) for name in inference.WORKLOADS
    )
    assert len(np.unique(uniform.prompts)) == 6 * 5
    assert grouped.prompt_indices.tolist() == [0, 0, 0, 0, 1, 1]
    assert len(np.unique(shared.prompts)) == 3 + 6 * 5
    assert set(uniform.lengths) == set(shared.lengths) == {48} != set(grouped.lengths)


def test_summary_matches_a_hand_computed_roofline():
    # Two samples of one 5-token prompt generate 1 and 3 tokens, in two engine steps.
    requests = RequestSet(np.zeros((1, 5), int), 0, np.array([0, 0]), np.array([1, 3]))
    steps = [StepRecord(2.0, True, np.array([1, 1])), StepRecord(5.0, False, np.array([0, 2]))]
    roofline = Roofline(Counts(ModelSpec(**SIZES), 0), 4, 1, Ceilings(1e4, 1.5e4, "measured"))
    summary = summarize_run(requests, steps, EngineStats(generated_tokens=4), roofline)
    prefill_flops = 4 * 2 * MATRICES + 64 * (1 + 2 + 3 + 4)
    first_flops = 2 * (2 * (MATRICES + LM_HEAD) + 64 * 5)  # two rows are compute-bound
    later_bytes = 4 * (2 * (MATRICES + LM_HEAD) + 32 * (6 + 7))
    expected = (prefill_flops + first_flops) / 1e4 + later_bytes / 1.5e4
    assert summary["over_roofline"] == pytest.approx(5 / expected)
    assert summary["decode_bandwidth_fraction"] == pytest.approx(later_bytes / 3 / 1.5e4)
    assert (summary["tokens_per_second"], summary["first_token_p99_seconds"]) == (0.8, 2)


def test_roofline_reads_shared_tokens_once_and_only_within_a_window():
    requests = RequestSet(np.zeros((2, 10), int), 6, np.array([0, 0, 1]), np.ones(3, int))
    spec = ModelSpec(**SIZES)
    windowed = dataclasses.replace(spec, window=4, windowed_layers=(0,))
    for architecture, key_count in (spec, 6 + 2 * 3 + 3), (windowed, 3 * 4):
        roofline = Roofline(Counts(architecture, 0), 2, 1, Ceilings(1, 1, "measured"))
        _, byte_counts = roofline.count_decode(requests, np.zeros(3, int), requests.lengths)
        assert byte_counts.tolist() == [2 * (MATRICES + LM_HEAD + 32 * key_count)]


def test_tpu_ceilings_are_the_published_peaks(monkeypatch):
    monkeypatch.setattr(devices, "detect_pod", lambda: parse_pod("v6e-8"))
    assert devices.get_ceilings(Compute()) == (8 * 918e12, 8 * 1638e9, "published")


def test_command_runs_the_engine(card, monkeypatch, capsys):
    monkeypatch.setattr(inference, "get_ceilings", lambda _: Ceilings(1e12, 1e11, "measured"))
    flags = "--requests 16 --group-size 2 --prompt-tokens 9 --mean-tokens 20 --workload long-tailed"
    main(["bench", "inference", "--model", card, *flags.split(), "--json"])
    report = json.loads(capsys.readouterr().out)
    (result,), lengths = report["results"], sample_lengths(16, 20, 80)
    assert (result["generated_tokens"], result["decode_steps"]) == (lengths.sum(), lengths.max())
    assert (result["prefill_tokens"], result["cached_tokens"]) == (8 * 8, 8 * 8)
    assert 0 < result["first_token_median_seconds"] < result["seconds"]
    assert result["over_roofline"] > 1 > result["decode_bandwidth_fraction"] > 0
    show_inference(report)
    assert "long-tailed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload unifrom", "unifrom"),
        ("--max-tokens 3", "--max-tokens is 3"),
        ("--prefix-tokens 500", "shared-prefix workload needs 580 positions"),
    ],
)
def test_invalid_flags_are_rejected(card, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "inference", "--model", card, *flags.split()])
    assert message in capsys.readouterr().err
