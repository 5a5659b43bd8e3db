"""The micro-batches of a workload, from the packer's own bin packing, without building them."""

import bisect
import functools
import math
from typing import NamedTuple

from reasonjax.batch import bucket
from reasonjax.bench.lengths import get_response_lengths
from reasonjax.bench.workload import Workload
from reasonjax.bin_packing import Assignment, Item, RowShape, assign_rows
from reasonjax.sharding.axes import RULES
from reasonjax.sharding.layout import Layout
from reasonjax.step_shapes import StepLimits

_MAX_PACKED_SAMPLES = 256  # a larger step is extrapolated from a part of its rows and samples


def parts(layout: Layout, axis: str | None) -> int:
    """Into how many parts `layout` splits a logical axis."""
    return math.prod(getattr(layout, name) for name in RULES[axis]) if axis else 1


class Packing(NamedTuple):
    """Sizes are those of one row of each micro-batch, padding included."""

    micro_batches: float
    total_length: float
    total_slots: float  # terms of the loss
    max_length: int


def get_step_limits(work: Workload) -> StepLimits | None:
    """Return the bounds that fix the row shapes. Plain training has none."""
    sizes = work.prompts_per_step, work.group, work.max_tokens
    return StepLimits(*sizes, work.prompt_tokens, work.prompt_tokens) if work.rollout else None


def estimate_packing(work: Workload, layout: Layout, parameter_count: int) -> Packing:
    """Return what `Model.pack` gives, if no two prompts or responses start alike."""
    rows, unit = work.rows_per_device * parts(layout, "rows"), math.lcm(128, layout.sequence)
    return _pack_rows(work, rows, unit, parameter_count)


@functools.lru_cache(maxsize=1024)
def _pack_rows(work: Workload, rows: int, unit: int, parameter_count: int) -> Packing:
    row_counts = (count for count in range(rows, 0, -1) if rows % count == 0)
    row_count = next((n for n in row_counts if work.samples * n <= _MAX_PACKED_SAMPLES * rows), 1)
    sample_count = math.ceil(work.samples * row_count / rows)
    lengths = get_response_lengths(work, min(sample_count, _MAX_PACKED_SAMPLES)).tolist()
    prompt = work.prompt_tokens
    items = [
        Item(None, prompt + length - 1, length, prompt if index % work.group else 0)
        for index, length in enumerate(lengths)
    ]
    if limits := get_step_limits(work):
        choices = limits.plan_row_shapes(
            row_length=work.row_length,
            rows=rows,
            unit=unit,
            work_per_token=work.rows_per_device * parameter_count,
        )
        oversized_count = sum(shape.length > work.row_length for shape in choices)
        batches = assign_rows(items, choices, row_count, oversized_count)
        shapes = [batch.shape.pad(unit) for batch in batches]
    else:
        shapes = _fit_shapes(items, work.row_length, row_count, unit)
    scale, (row_lengths, slots) = sample_count / len(items), zip(*shapes, strict=True)
    return Packing(
        scale * len(shapes), scale * sum(row_lengths), scale * sum(slots), max(row_lengths)
    )


def _fit_shapes(items: list[Item[None]], row_length: int, rows: int, unit: int) -> list[RowShape]:
    """Return the shortest rows that need no additional micro-batch, for unshared `items`."""
    longest = max(item.tokens for item in items)
    limit, lengths = max(row_length, longest), [bucket(longest, unit)]
    while lengths[-1] < limit:
        lengths.append(bucket(lengths[-1] + 1, unit))

    @functools.cache
    def assign(length: int) -> list[Assignment[None]]:
        return assign_rows(items, [RowShape(min(length, limit), min(length, limit))], rows)

    count = len(assign(lengths[-1]))
    index = bisect.bisect_left(lengths, True, key=lambda length: len(assign(length)) <= count)
    filled = [row for batch in assign(lengths[index]) for row in batch.rows]
    length = max(sum(item.tokens for item in row) for row in filled)
    slots = max(sum(item.terms for item in row) for row in filled)
    return [RowShape(bucket(length, unit), bucket(slots, unit))] * count
