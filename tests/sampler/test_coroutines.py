import dataclasses
import threading

import jax

from reasonjax.sampler import Sampling
from reasonjax.sampler.coroutines import run_coroutines
from reasonjax.sampler.scripts import Draw
from tests import tiny
from tests.sampler import reference

DRAW = Draw((1, 5), Sampling(3), 3)


def test_a_sequence_that_waits_for_a_tool_holds_up_no_other():
    """The slow tool returns only after the other sequence has finished."""
    other_finished = threading.Event()

    def call_slow_tool():
        yield DRAW
        text = yield lambda: "released" if other_finished.wait(60) else "timed out"
        yield DRAW
        return text

    def call_quick_tools():
        for _ in range(3):
            yield DRAW
            yield lambda: "quick"
        other_finished.set()

    coroutines = [call_slow_tool(), call_quick_tools()]
    assert run_coroutines(tiny.model(), coroutines, jax.random.key(0))[0] == "released"


def test_in_training_a_tool_neither_stalls_decoding_nor_changes_the_schedule():
    events, decoding_finished = [], threading.Event()

    def call_tool(name, tool):
        yield DRAW
        yield tool
        events.append(name)

    def decode_long():
        yield Draw((1, 5), Sampling(100), 100)
        events.append("long")
        decoding_finished.set()

    model = dataclasses.replace(reference.with_end_ids(tiny.model()), is_training=True)
    slow, quick = (
        call_tool("slow", lambda: str(decoding_finished.wait(60))),
        call_tool("quick", str),
    )
    run_coroutines(model, [slow, quick, decode_long()], jax.random.key(0))
    assert events == ["long", "slow", "quick"]
