import json
import math

import pytest

from reasonjax.bench import kernels
from reasonjax.cli import main
from reasonjax.errors import UserError
from reasonjax.kernels.logprobs.blocks import Blocks, configured_blocks

SMALL = ["bench", "kernels", "--tokens", "64", "--widths", "8", "--vocabularies", "4096"]


@pytest.mark.slow
def test_reports_each_implementation_and_blocks_that_training_accepts(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "CHUNKS", (256,))
    main([*SMALL, "--json"])
    report = json.loads(capsys.readouterr().out)
    rows = {(row["implementation"], row["kl"]): row for row in report["results"]}
    assert len(rows) == len(report["results"]) == 4
    assert all(row["forward_backward_seconds"] > 0 for row in rows.values())
    assert rows["xla", True]["scratch_bytes"] < rows["reference", True]["scratch_bytes"]
    monkeypatch.setenv("REASONJAX_BLOCKS", report["blocks"])
    assert configured_blocks().chunk in (256, 512)


def test_the_search_finds_the_fastest_blocks_that_fit(monkeypatch, capsys):
    def measure(work, implementation, blocks, repeats, backward=True):
        if blocks.tokens > 1024 or implementation == "reference":
            return kernels.Timing(None, None)
        return kernels.Timing(2**20, 1 + abs(math.log2(blocks.chunk / 4096)) + 1024 / blocks.tokens)

    monkeypatch.setattr(kernels, "measure", measure)
    assert kernels.best_blocks(None, "pallas", Blocks(), 1) == Blocks(chunk=4096, tokens=1024)
    main(SMALL)
    out = capsys.readouterr().out
    assert "no room" in out
    assert "export REASONJAX_BLOCKS=chunk=4096,tokens=512," in out


def test_a_program_too_large_for_the_memory_is_not_run(monkeypatch):
    monkeypatch.setattr(kernels, "_memory_bytes", lambda: 1000)
    timing = kernels.measure(
        kernels.Workload(64, 8, 64, "float32", False), "reference", Blocks(), 1
    )
    assert timing.seconds is None
    assert timing.scratch_bytes >= 64 * 64 * 4


@pytest.mark.parametrize("flags", [{"tokens": (0,)}, {"repeats": 0}, {"widths": (10**9,)}])
def test_impossible_sizes_are_refused(flags):
    with pytest.raises(UserError):
        kernels.run(kernels.KernelBench(**flags))
