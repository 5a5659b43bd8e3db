"""Runs generation coroutines on one engine. One that waits for a tool stalls no other."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import jax

from reasonjax.model import Model
from reasonjax.progress import show_generation_progress
from reasonjax.sampler.engine import InferenceEngine, create_engine, get_request_seed
from reasonjax.sampler.scripts import Draw, Script
from reasonjax.sharding import hosts

type TokenCallback = Callable[[list[int]], None]  # gets a growing sequence, its prompt included


def derive_stream(*indices: int) -> int:
    """Return the random stream that these indices identify."""
    return zlib.crc32(repr(indices).encode()) >> 1


def run_coroutines[T](
    model: Model,
    coroutines: Sequence[Script[T]],
    key: jax.Array,
    engine: InferenceEngine | None = None,
    on_token: TokenCallback | None = None,
    streams: Sequence[int] | None = None,
) -> list[T]:
    """Return each coroutine's result.

    Args:
        model: In training, tools' results are collected only when the engine is idle, so that its
            batches do not depend on wall-clock time. Otherwise they are polled at every step.
        coroutines: See `scripts`.
        key: With a coroutine's index and the number of its draw, it decides the samples.
        engine: An idle engine for `model`, whose prefix cache is then used and kept.
        on_token: Called after every token, in place of a progress bar.
        streams: For coroutines of one draw each, their random streams.
    """
    engine = engine or create_engine(model, len(coroutines))
    seed, draw_counts = get_request_seed(key), [0] * len(coroutines)
    results: dict[int, T] = {}
    requests: dict[int, tuple[int, list[int]]] = {}  # by id: the coroutine, and its tokens so far
    tool_calls: dict[int, Future[str] | None] = {}  # only the writing host has the futures

    def resume(index: int, value: Any) -> None:
        try:
            request = coroutines[index].send(value)
        except StopIteration as end:
            results[index] = end.value
            return
        if not isinstance(request, Draw):
            tool_calls[index] = _start_thread(request) if hosts.is_writer() else None
            return
        draw_counts[index] += 1
        stream = streams[index] if streams else derive_stream(index, draw_counts[index])
        request_id = engine.add_request(
            request.tokens,
            request.sampling,
            seed=seed._replace(stream=stream),
            max_tokens=request.limit,
            is_continuation=draw_counts[index] > 1,
        )
        requests[request_id] = index, list(request.tokens)

    with contextlib.ExitStack() as stack:
        stack.push(lambda error_type, *_: engine.reset() if error_type else None)
        advance = (
            None if on_token else stack.enter_context(show_generation_progress(len(coroutines)))
        )
        for index in range(len(coroutines)):
            resume(index, None)
        while requests or tool_calls:
            finished_count, outputs = len(results), engine.run_step(1 if on_token else None)
            for output in outputs:
                index, tokens = requests[output.request_id]
                if on_token:
                    tokens += output.new_tokens
                    on_token(tokens)
                if output.completion:
                    del requests[output.request_id]
                    resume(index, output.completion)
            if tool_calls and not (requests and model.is_training):
                for index, text in _collect_tool_results(
                    tool_calls, bool(requests), model.is_training
                ):
                    del tool_calls[index]
                    resume(index, text)
            if advance:
                advance(
                    sum(len(output.new_tokens) for output in outputs), len(results) - finished_count
                )
    return [results[index] for index in range(len(coroutines))]


def _start_thread(wait_for_text: Callable[[], str]) -> Future[str]:
    """Call `wait_for_text` in a daemon thread, which cannot delay the process's exit."""
    future: Future[str] = Future()

    def run() -> None:
        try:
            future.set_result(wait_for_text())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _collect_tool_results(
    tool_calls: dict[int, Future[str] | None], is_decoding: bool, wait_for_all: bool
) -> list[tuple[int, str]]:
    """Return the finished calls on every host. An idle engine waits for at least one."""

    def collect() -> list[tuple[int, str]]:
        futures = {index: future for index, future in sorted(tool_calls.items()) if future}
        if not is_decoding:
            wait(futures.values(), return_when=FIRST_COMPLETED)
        return [
            (index, future.result())
            for index, future in futures.items()
            if wait_for_all or future.done()
        ]

    return hosts.on_writer(collect)
