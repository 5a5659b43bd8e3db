import json

import jax
import pytest

from reasonjax.cli import main
from reasonjax.kernels import check


@pytest.mark.slow
def test_every_kernel_passes_on_this_machine(capsys):
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["devices"] == {"cpu": 8}
    assert report["versions"]["jax"] == jax.__version__
    assert len(report["checks"]) == 16  # four cases, two implementations, two dtypes
    for result in report["checks"]:
        assert result["passed"]
        if result["kernel"].startswith("paged"):
            assert result["value_error"] > 0 and result["gradient_error"] is None
        else:
            assert result["gradient_error"] > 0


def test_a_failure_is_listed_and_sets_the_exit_status(monkeypatch, capsys):
    checks = [
        check.KernelCheck("attention", "xla", "float32", 1e-7, 2e-7),
        check.KernelCheck("paged decode", "xla", "float32", 3e-7),
        check.KernelCheck("attention", "pallas", "float32", failure="it gives NaN"),
    ]
    monkeypatch.setattr(check, "check_kernels", lambda: checks)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    out, err = capsys.readouterr()
    assert "8 x cpu" in out
    assert "ok: values 1e-07, gradients 2e-07" in out
    assert "ok: values 3e-07\n" in out
    assert "FAILED: it gives NaN" in out
    assert "--kernels xla" in err
