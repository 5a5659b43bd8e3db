"""A batch is rows of token trees.

Examples that start alike share their common tokens, so a prompt is computed once for its group.
Trees are stored in pre-order, and `end[j]` is one past the last descendant of token `j`:

    token i attends to token j   exactly when   j <= i < end[j]
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from reasonjax.bin_packing import Assignment, Item, RowShape, assign_rows

type Array = Any  # NumPy while packing, JAX once placed

DEFAULT_ROW_LENGTH = 2048  # by default, unless two of the longest example need more


class Rows(NamedTuple):
    """The model's input. Each field is `[rows, length]`; padding is one-token trees."""

    tokens: Array
    position: Array  # depth in the tree
    end: Array


class Batch(NamedTuple):
    """Rows, and the terms of a loss on them. Terms are `[rows, slots]`, padded with zeros."""

    rows: Rows
    parent: Array  # the token whose hidden state each term reads
    values: dict[str, Array]  # at least `target` and `weight`
    reference_states: Array = None  # [rows, slots, width], if they were computed ahead


@dataclass(frozen=True)
class Example:
    """One sequence, and a term of the loss for each index in `parent`."""

    tokens: np.ndarray
    parent: np.ndarray
    values: dict[str, Any]  # one for each term, or one for all
    bundle: int | None = None  # examples with the same number share a row, so a loss can join them

    @classmethod
    def continuation(
        cls,
        prompt: ArrayLike,
        response: ArrayLike,
        given: ArrayLike | None = None,
        /,
        **values: ArrayLike,
    ) -> Self:
        """A term for each token of `response`, except where `given` says that it is no model's.

        Nothing reads the last token's state.
        """
        tokens = np.concatenate([prompt, response]).astype(np.int32)
        first = np.size(prompt)
        parent = np.arange(first - 1, len(tokens) - 1)
        values = {"target": tokens[first:], **values}
        if given is not None:
            own = ~np.asarray(given, bool)
            parent = parent[own]
            values = {name: np.broadcast_to(one, own.shape)[own] for name, one in values.items()}
        return cls(tokens[:-1], parent, values)


def bucket(size: int, least: int = 128) -> int:
    """Round up to a multiple of `least`, and to one of four sizes in each doubling."""
    multiples = -(-max(size, 1) // least)
    step = 1 << max(multiples.bit_length() - 3, 0)
    return -(-multiples // step) * step * least


def power_of_two(size: int | np.integer, least: int = 1) -> int:
    """Round up further than `bucket` does, for programs that are slow to compile."""
    return max(1 << max(int(size) - 1, 0).bit_length(), least)


def pack(
    examples: Sequence[Example],
    *,
    row_length: int | None,
    rows: int,
    unit: int = 128,
    shapes: Sequence[RowShape] = (),
) -> list[Batch]:
    """Pack examples into micro-batches of `rows` rows, padded to a multiple of `unit` tokens.

    Each micro-batch has one of `shapes`, which are in decreasing order. Without `shapes`, all have
    the smallest shape that minimizes their count. A row exceeds `row_length` only in a micro-batch
    with a longer example or bundle. A tree that spans rows repeats its shared prefix in each.
    """
    items = _build_items(examples)
    largest = RowShape(max(item.tokens for item in items), max(item.terms for item in items))
    if not shapes or not shapes[0].can_hold(largest):
        return _pack_to_fit(items, max(largest), row_length, rows, unit)
    oversized_count = sum(shape.length > row_length for shape in shapes) if row_length else 0
    return [
        _stack(_build_forests(row_items), rows, *shape.pad(unit))
        for shape, row_items in assign_rows(items, shapes, rows, oversized_count)
    ]


def _pack_to_fit(
    items: list[Item[list[Example]]], longest: int, row_length: int | None, rows: int, unit: int
) -> list[Batch]:
    """Bisect over buckets for the shortest rows that need no additional micro-batch."""
    limit = max(row_length, longest) if row_length else max(DEFAULT_ROW_LENGTH, 2 * longest)
    lengths = [bucket(longest, unit)]
    while lengths[-1] < limit:
        lengths.append(bucket(lengths[-1] + 1, unit))

    @functools.cache
    def assign_at_length(length: int) -> list[Assignment[list[Example]]]:
        return assign_rows(items, [RowShape(min(length, limit), min(length, limit))], rows)

    min_count = len(assign_at_length(lengths[-1]))
    index = bisect.bisect_left(
        lengths, True, key=lambda length: len(assign_at_length(length)) <= min_count
    )
    batches = [_build_forests(row_items) for _, row_items in assign_at_length(lengths[index])]
    forests = list(itertools.chain(*batches))
    length = bucket(max(len(forest.rows.tokens) for forest in forests), unit)
    slots = bucket(max(len(forest.parent) for forest in forests), unit)
    return [_stack(batch, rows, length, slots) for batch in batches]


def _build_items(examples: Sequence[Example]) -> list[Item[list[Example]]]:
    """An item for each bundle or unbundled example, in lexicographic order of their prefixes."""

    def get_sort_key(tokens: np.ndarray) -> bytes:
        return tokens.astype(">u4").tobytes()

    bundles: dict[object, list[Example]] = {}
    for index, example in enumerate(sorted(examples, key=lambda one: get_sort_key(one.tokens))):
        key = (index,) if example.bundle is None else example.bundle
        bundles.setdefault(key, []).append(example)
    entries = []
    for bundle in bundles.values():
        shared = _get_shared_lengths(bundle)
        prefix = bundle[0].tokens[: min(shared[1:], default=None)]
        entries.append((prefix, bundle, sum(len(one.tokens) for one in bundle) - sum(shared)))
    entries.sort(key=lambda entry: get_sort_key(entry[0]))
    shared = [0, *(common_length(a[0], b[0]) for a, b in itertools.pairwise(entries))]
    return [
        Item(bundle, tokens, sum(len(example.parent) for example in bundle), shared_length)
        for (_, bundle, tokens), shared_length in zip(entries, shared, strict=True)
    ]


def _build_forests(row_items: list[list[Item[list[Example]]]]) -> list[Batch]:
    rows = ([example for item in items for example in item.payload] for items in row_items)
    return [_build_forest(examples) for examples in rows]


def _get_shared_lengths(examples: list[Example]) -> list[int]:
    """The length of each example's common prefix with the previous example."""
    return [0, *(common_length(a.tokens, b.tokens) for a, b in itertools.pairwise(examples))]


def common_length(a: Array, b: Array) -> int:
    """How many first items two sequences have in common."""
    size = min(len(a), len(b))
    differences = np.flatnonzero(np.not_equal(a[:size], b[:size]))
    return int(differences[0]) if len(differences) else size


def _build_forest(examples: list[Example]) -> Batch:
    """One unpadded row."""
    shared = _get_shared_lengths(examples)
    size = sum(len(example.tokens) for example in examples) - sum(shared)
    tokens, position, end = np.zeros((3, size), np.int32)
    path, filled, parents = np.zeros(0, np.int32), 0, []
    for example, common in zip(examples, shared, strict=True):
        start, filled = filled, filled + len(example.tokens) - common
        path = np.concatenate([path[:common], np.arange(start, filled, dtype=np.int32)])
        tokens[path], position[path], end[path] = example.tokens, np.arange(len(path)), filled
        parents.append(path[example.parent])
    values = {
        name: np.concatenate([np.full(len(one.parent), one.values[name]) for one in examples])
        for name in examples[0].values
    }
    return Batch(Rows(tokens, position, end), np.concatenate(parents), values)


def _stack(forests: list[Batch], rows: int, length: int, slots: int) -> Batch:
    def padded(parts: list[np.ndarray], size: int) -> np.ndarray:
        array = np.zeros((rows, size), np.int32 if parts[0].dtype.kind == "i" else np.float32)
        for row, part in zip(array, parts, strict=False):
            row[: len(part)] = part
        return array

    fields = zip(*(forest.rows for forest in forests), strict=True)
    tokens, position, end = (padded(list(parts), length) for parts in fields)
    end = np.maximum(end, np.arange(1, length + 1, dtype=np.int32))
    values = {
        name: padded([forest.values[name] for forest in forests], slots)
        for name in forests[0].values
    }
    parent = padded([forest.parent for forest in forests], slots)
    return Batch(Rows(tokens, position, end), parent, values)
