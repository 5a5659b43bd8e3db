"""Assign sequences to rows by first-fit decreasing, counting a prefix once in each row."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_MAX_SKIPPED_ITEMS = 64  # per row, which keeps the time linear in the item count
_MICRO_BATCH_COST = 32  # the fixed cost of a micro-batch, in tokens per row


class RowShape(NamedTuple):
    """The capacity of a row."""

    length: int  # tokens
    slots: int  # terms of the loss

    def can_hold(self, other: "RowShape") -> bool:
        return other.length <= self.length and other.slots <= self.slots

    def pad(self, unit: int) -> "RowShape":
        """Round both sizes up to a multiple of `unit`."""
        return RowShape(*(math.ceil(size / unit) * unit for size in self))


class Item[T](NamedTuple):
    """Sequences that must be in one row."""

    payload: T
    tokens: int
    terms: int
    shared: int  # the length of the common prefix with the previous item in its list


class Assignment[T](NamedTuple):
    """One micro-batch. Empty rows are omitted."""

    shape: RowShape
    rows: list[list[Item[T]]]


def assign_rows[T](
    items: Sequence[Item[T]], shapes: Sequence[RowShape], row_count: int, oversized_count: int = 0
) -> list[Assignment[T]]:
    """Assign `items`, given in lexicographic order, to micro-batches of `row_count` rows.

    `shapes` are in decreasing order, and the first must hold any single item. The first
    `oversized_count` are used only for items that need them, and the next is the default. Smaller
    shapes replace the last micro-batch where that reduces padding.
    """
    ordered = _sort_longest_first(items)
    best = latest = _fill_batches(ordered, shapes[: oversized_count + 1], row_count)
    for index in range(oversized_count + 1, len(shapes)):
        tail = [item for row in latest[-1].rows for item in row]
        latest = latest[:-1] + _fill_batches(tail, shapes[: index + 1], row_count)
        best = min(best, latest, key=_compute_cost)
    return best


def _compute_cost[T](assignments: list[Assignment[T]]) -> int:
    return sum(assignment.shape.length + _MICRO_BATCH_COST for assignment in assignments)


def _sort_longest_first[T](items: Sequence[Item[T]]) -> list[Item[T]]:
    """Order the children of each node of the prefix trie by their longest item, decreasing.

    The result is still a depth-first order, so the common prefix of any two items is the minimum
    of `shared` over the items after the first, through the second.
    """
    stack: list[tuple[int, list[list[Item[T]]]]] = []  # open trie nodes: depth and subtrees
    subtree: list[Item[T]] = []
    for item, next_shared in zip(items, [*(item.shared for item in items[1:]), -1], strict=True):
        subtree = [item]
        while stack and stack[-1][0] > next_shared:
            depth, children = stack.pop()
            subtree, *others = sorted([*children, subtree], key=lambda child: -child[0].tokens)
            for first, *rest in others:
                subtree += [first._replace(shared=depth), *rest]
        if not stack or stack[-1][0] < next_shared:
            stack.append((next_shared, []))
        stack[-1][1].append(subtree)
    return subtree


def _fill_batches[T](
    items: Sequence[Item[T]], shapes: Sequence[RowShape], row_count: int
) -> list[Assignment[T]]:
    """Give each micro-batch the smallest of `shapes` that holds its first item, and fill it."""
    queue, assignments = deque(items), []
    while queue:
        required = RowShape(queue[0].tokens, queue[0].terms)
        shape = next(shape for shape in reversed(shapes) if shape.can_hold(required))
        rows: list[list[Item[T]]] = []
        while len(rows) < row_count and (row := _fill_row(queue, shape)):
            rows.append(row)
        assignments.append(Assignment(shape, rows))
    return assignments


def _fill_row[T](queue: deque[Item[T]], shape: RowShape) -> list[Item[T]]:
    """Remove the first items that fit from `queue`, keeping `shared` valid in both lists."""
    row: list[Item[T]] = []
    skipped: list[Item[T]] = []
    free_tokens, free_slots = shape
    shared_with_row = shared_with_skipped = 0
    while queue and len(skipped) < _MAX_SKIPPED_ITEMS:
        item = queue.popleft()
        shared_with_row = min(shared_with_row, item.shared)
        shared_with_skipped = min(shared_with_skipped, item.shared)
        if item.tokens - shared_with_row <= free_tokens and item.terms <= free_slots:
            row.append(Item(item.payload, item.tokens, item.terms, shared_with_row))
            free_tokens -= item.tokens - shared_with_row
            free_slots -= item.terms
            shared_with_row = item.tokens
        else:
            skipped.append(Item(item.payload, item.tokens, item.terms, shared_with_skipped))
            shared_with_skipped = item.tokens
    queue.extendleft(reversed(skipped))
    return row
