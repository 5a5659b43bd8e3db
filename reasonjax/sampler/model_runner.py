"""The devices' side of the engine: it owns the weights and the KV pool, and calls the programs."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from reasonjax.memory import physical_bytes
from reasonjax.nn.params import Params
from reasonjax.sampler import inputs, programs
from reasonjax.sampler.config import (
    ACCELERATOR_POOL_FRACTION,
    CPU_POOL_FRACTION,
    EngineConfig,
    get_token_bytes,
)
from reasonjax.sampler.programs import DecodeLimits, DecodeState, KVCachePool
from reasonjax.sampler.sequence import PageCopy, PrefillSpan, SequenceState
from reasonjax.sharding import hosts
from reasonjax.sharding.axes import shards

# Free memory is rounded down to this part of the total. Small allocations then cannot change the
# pool's shape, which would compile again and make a resumed run round differently.
_MEMORY_GRANULARITY = 32
_LOGITS_COPIES = 4  # float32 arrays of a batch's logits that sampling may hold
_STATES_PER_FETCH = 128  # hidden states of each replica


class ModelRunner:
    """Arguments that are lists have an item for each replica."""

    def __init__(self, params: Params, mesh: Mesh, config: EngineConfig) -> None:
        self.params, self._mesh, self._config = params, mesh, config
        self._pool: KVCachePool = []
        self._stop_table: tuple[np.ndarray, jax.Array] | None = None
        with jax.set_mesh(mesh):
            itemsize = jnp.dtype(params.compute.dtype).itemsize
            self.replica_count = shards("rows")
            self.token_bytes = get_token_bytes(params.spec, itemsize, shards("heads"))

    @property
    def page_count(self) -> int:
        return self._pool[0].shape[1] if self._pool else 0

    def measure_page_limits(self) -> tuple[int, int]:
        """Return the pages in this engine's share of the free memory, and those in all of it."""
        devices = self._mesh.local_devices
        if statistics := devices[0].memory_stats():
            total, fraction = statistics["bytes_limit"], ACCELERATOR_POOL_FRACTION
            arrays = jax.live_arrays()
        else:
            total, fraction = physical_bytes() // len(devices), CPU_POOL_FRACTION
            arrays = jax.tree.leaves(self.params)
        # Arrays that share a buffer count once. The allocator's own count includes freed buffers
        # that running programs still hold, and so depends on timing.
        buffers = {
            shard.data.unsafe_buffer_pointer(): shard.data.nbytes
            for array in arrays
            if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
            for shard in array.addressable_shards
            if shard.device == devices[0]
        }
        unit = total // _MEMORY_GRANULARITY
        free = (total - sum(buffers.values())) // unit * unit
        if self._mesh.is_multi_process:
            free = min(hosts.gather(lambda: [free]))
        logits_bytes = 4 * _LOGITS_COPIES * self._config.slot_count * self.params.spec.vocab_size
        limit = max(min(free * ACCELERATOR_POOL_FRACTION, free - logits_bytes), 0)
        share = min(free * fraction, limit) * self._config.memory_share
        page_bytes = self.token_bytes * self._config.page_size
        return int(share // page_bytes), int(limit // page_bytes)

    def resize_pool(self, page_count: int) -> None:
        """Grow the pool a layer at a time, so that the old and the new never coexist whole."""
        resize = partial(
            programs.resize_layer_pages,
            self.params.replace(weights=None),
            page_count=page_count,
            page_size=self._config.page_size,
        )
        with self._enter_mesh():
            if not self._pool:
                self._pool = [resize(None) for _ in range(self.params.spec.layers)]
                return
            for index in range(len(self._pool)):
                self._pool[index] = resize(self._pool[index]).block_until_ready()

    def free_pool(self) -> None:
        self._pool = []

    def copy_pages(self, copies: Sequence[Sequence[PageCopy]]) -> None:
        size = self._config.copies_per_dispatch
        for start in range(0, max(map(len, copies)), size):
            batches = [
                inputs.build_copy_batch(queue[start : start + size], size) for queue in copies
            ]
            with self._enter_mesh():
                self._pool = programs.copy_pool_pages(self._pool, self._stack_and_shard(batches))

    def prefill(
        self, spans: Sequence[Sequence[PrefillSpan]]
    ) -> dict[SequenceState, list[np.ndarray]]:
        """Compute the spans in chunks. Return the hidden states at any `state_positions`."""
        queues = [deque(replica_spans) for replica_spans in spans]
        token_count = max(sum(span.end - span.start for span in queue) for queue in queues)
        program = programs.fused_prefill if self._config.fuse_layers else programs.prefill
        states: dict[SequenceState, list[np.ndarray]] = {}
        while token_count > 0:
            size = self._config.get_chunk_size(token_count)
            chunks = [inputs.take_chunk(queue, size) for queue in queues]
            with self._enter_mesh():
                self._pool, hidden = program(
                    self.params, self._pool, self._build_prefill(chunks, size)
                )
                for sequence, state in self._fetch_states(chunks, hidden):
                    states.setdefault(sequence, []).append(state)
            token_count -= size
        return states

    def decode(
        self,
        sequences: Sequence[Sequence[SequenceState]],
        batch_size: int,
        stop_table: np.ndarray,
        limits: DecodeLimits,
    ) -> DecodeState:
        """Run one dispatch on sequences that are sorted by their pages. Return NumPy arrays."""
        with self._enter_mesh():
            arguments = self._build_decode(sequences, batch_size, stop_table, limits)
            self._pool, state = self._get_decode_program()(self.params, self._pool, *arguments)
        return jax.tree.map(hosts.fetch, state)

    def compile_programs(self, stop_table: np.ndarray) -> None:
        """Compile every program for the pool's present size, in parallel."""
        config, empty = self._config, [[] for _ in range(self.replica_count)]  # type: ignore[var-annotated]
        limits = DecodeLimits(np.int32(1), np.int32(1))
        with self._enter_mesh():
            chunks = [[self._build_prefill(empty, size)] for size in config.prefill_chunk_sizes]
            batches = [
                self._build_decode(empty, size, stop_table, limits)
                for size in config.decode_batch_sizes
            ]
            copies = self._stack_and_shard(
                [inputs.build_copy_batch([], config.copies_per_dispatch)] * len(empty)
            )
            if not config.fuse_layers:
                # Every layer calls the same programs, so an empty batch in one compiles them.
                for program, calls in (
                    (programs.prefill, chunks),
                    (self._get_decode_program(), batches),
                ):
                    for arguments in calls:
                        self._pool[:1], _ = program(self.params, self._pool[:1], *arguments)
                self._pool = programs.copy_pool_pages(self._pool, copies)
                return
            shared, capacity = (self.params, self._pool), config.steps_per_dispatch
            lowered = [
                *(
                    programs.fused_decode.lower(*shared, *arguments, step_capacity=capacity)
                    for arguments in batches
                ),
                *(programs.fused_prefill.lower(*shared, *arguments) for arguments in chunks),
                programs.copy_pool_pages.lower(self._pool, copies),
            ]

        def compile_program(program: jax.stages.Lowered) -> None:
            with self._enter_mesh():
                program.compile()

        with ThreadPoolExecutor(os.cpu_count()) as executor:
            list(executor.map(compile_program, lowered))

    def _fetch_states(
        self, chunks: Sequence[Sequence[PrefillSpan]], hidden: jax.Array
    ) -> Iterator[tuple[SequenceState, np.ndarray]]:
        """Yield the requested hidden states. No other row of `hidden` leaves its device."""
        rows = list(map(_find_state_rows, chunks))
        for start in range(0, max(map(len, rows)), _STATES_PER_FETCH):
            blocks = [replica_rows[start : start + _STATES_PER_FETCH] for replica_rows in rows]
            indices = [
                np.resize([row for _, row in block] or [0], _STATES_PER_FETCH) for block in blocks
            ]
            fetched = hosts.fetch(programs.take_rows(hidden, self._stack_and_shard(indices)))
            for block, states in zip(blocks, fetched, strict=True):
                yield from zip((sequence for sequence, _ in block), states, strict=False)

    def _get_decode_program(self) -> Callable[..., tuple[KVCachePool, DecodeState]]:
        capacity = self._config.steps_per_dispatch
        if self._config.fuse_layers:
            return partial(programs.fused_decode, step_capacity=capacity)
        return partial(programs.decode, step_capacity=capacity, while_loop=programs.run_host_loop)

    def _build_prefill(
        self, chunks: Sequence[Sequence[PrefillSpan]], size: int
    ) -> inputs.PrefillBatch:
        return self._stack_and_shard(
            [
                inputs.build_prefill_batch(chunk, size, self.page_count, self._config)
                for chunk in chunks
            ]
        )

    def _build_decode(
        self,
        sequences: Sequence[Sequence[SequenceState]],
        batch_size: int,
        stop_table: np.ndarray,
        limits: DecodeLimits,
    ) -> list[Any]:
        if self._stop_table is None or self._stop_table[0] is not stop_table:
            self._stop_table = stop_table, hosts.place(stop_table, self._mesh)
        batches = [
            inputs.build_decode_batch(replica_sequences, batch_size, self.page_count, self._config)
            for replica_sequences in sequences
        ]
        return [self._stack_and_shard(batches), self._stop_table[1], limits]

    def _stack_and_shard[T](self, batches: Sequence[T]) -> T:
        """Stack the replicas' inputs and move them to their devices."""
        if self._mesh.size == 1 and self._config.fuse_layers:  # jit transfers these fastest
            return jax.tree.map(lambda array: array[None], batches[0])
        return jax.tree.map(
            lambda *arrays: hosts.place(np.stack(arrays), self._mesh, "rows"), *batches
        )

    @contextlib.contextmanager
    def _enter_mesh(self) -> Iterator[None]:
        with jax.set_mesh(self._mesh), self.params.compute.precision():
            yield


def _find_state_rows(chunk: Sequence[PrefillSpan]) -> list[tuple[SequenceState, int]]:
    """Return the index in the chunk of each of its sequences' `state_positions`."""
    rows, offset = [], 0
    for sequence, start, end in chunk:
        positions = (position for position in sequence.state_positions if start <= position < end)
        rows += [(sequence, offset + position - start) for position in positions]
        offset += end - start
    return rows
