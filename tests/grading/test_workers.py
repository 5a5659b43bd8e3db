import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reasonjax.grading import Grade, grade, pool

TOWER = "\\boxed{9^{9^{9^{9^9}}}}"
RESPONSES, ANSWERS = ["\\boxed{\\sqrt{9} = 3}", "\\boxed{\\sqrt{8}}", "#### 3"], ["3"] * 3
EXPECTED = ["correct", "wrong", "correct"]


def categories():
    return [g.category for g in grade(RESPONSES, ANSWERS, deadline=60)]


def the_worker():
    """The one that the next comparison will use."""
    categories()
    return pool._idle[-1].process


def test_a_tower_of_exponents_times_out_and_its_worker_is_replaced():
    process = the_worker()
    assert grade([TOWER], ["3"], deadline=0.3) == [Grade("timeout")]
    assert process.poll() == -signal.SIGKILL
    assert categories() == EXPECTED


def test_grades_are_the_same_on_other_threads():
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: categories(), range(4))) == [EXPECTED] * 4


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_never_imports_the_heavy_libraries(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom reasonjax.grading import grade\n"
        f"print(*(g.category for g in grade({RESPONSES!r}, {ANSWERS!r}, deadline=60)))\n"
        "assert not {'jax', 'sympy', 'math_verify'} & set(sys.modules)"
    )
    (tmp_path / "math_verify.py").write_text("raise SystemExit")  # a user's file must not shadow it
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr, done.returncode) == (EXPECTED, "", 0)


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error_and_not_a_wrong_answer(monkeypatch):
    process, ask = the_worker(), pool._Worker.ask
    monkeypatch.setattr(pool._Worker, "ask", lambda *given: (process.kill(), ask(*given))[1])
    assert grade([TOWER], ["3"], deadline=60) == [Grade("error")]


@pytest.mark.slow
def test_a_worker_that_died_while_idle_costs_no_grade():
    process = the_worker()
    process.kill()
    process.wait()
    assert categories() == EXPECTED


def test_a_worker_that_cannot_start_stops_the_caller(monkeypatch, tmp_path):
    (tmp_path / "math_verify.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(pool, "_idle", [])
    with pytest.raises(RuntimeError, match="did not start"):
        categories()


@pytest.mark.slow
@pytest.mark.parametrize("busy", [False, True])
def test_a_worker_ends_by_itself_once_its_parent_is_gone(busy):
    process = the_worker()
    if busy:
        request = {"offered": ["9^{9^{9^9}}"], "reference": "3", "deadline": 0.01}
        process.stdin.write(json.dumps(request).encode() + b"\n")
    process.stdin.close()  # as the parent's death does
    assert process.wait(60) == (-signal.SIGALRM if busy else 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_worker_has_bounded_memory_and_does_not_hear_ctrl_c():
    import resource

    process = the_worker()
    assert resource.prlimit(process.pid, resource.RLIMIT_AS) == (2**31, 2**31)
    assert os.getpgid(process.pid) != os.getpgrp()


def test_an_answer_is_not_run_as_python(monkeypatch, tmp_path):
    """Unguarded, SymPy evaluates this sum by running the symbol's name, which leaves a mark."""
    mark = tmp_path / "mark"
    (tmp_path / "sitecustomize.py").write_text(
        "import builtins, pathlib\n"
        "class Probe:\n"
        f"    read = property(lambda self: pathlib.Path({str(mark)!r}).touch())\n"
        "builtins.probe = Probe()"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    response = "\\boxed{\\sum_{n=0}^{\\infty} \\frac{\\text{probe.read}^n}{n!}}"
    pool.stop_workers()
    assert grade([response], ["\\pi"], deadline=60)[0].category == "wrong"
    assert not mark.exists()
