import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.batch import Example, bucket, pack
from reasonjax.bin_packing import RowShape
from reasonjax.step_shapes import StepLimits

# Few words, so that examples often start alike.
pieces = st.lists(st.integers(0, 2), min_size=1, max_size=9)


def test_a_group_is_one_tree_in_pre_order():
    examples = [Example.continuation([7, 8], tail, weight=1.0) for tail in ([3, 4, 5], [1, 2])]
    [batch] = pack(examples, row_length=6, rows=1, unit=6)
    assert batch.rows.tokens.tolist() == [[7, 8, 3, 4, 1, 0]]
    assert batch.rows.position.tolist() == [[0, 1, 2, 3, 2, 0]]
    assert batch.rows.end.tolist() == [[5, 5, 4, 4, 5, 6]]
    assert batch.parent.tolist() == [[1, 2, 3, 1, 4, 0]]
    assert batch.values["target"].tolist() == [[3, 4, 5, 1, 2, 0]]
    assert batch.values["weight"].tolist() == [[1, 1, 1, 1, 1, 0]]


@given(
    st.lists(st.tuples(pieces, pieces), min_size=1, max_size=12),
    st.integers(1, 40),
    st.integers(1, 3),
    st.sampled_from([(), (RowShape(24, 12), RowShape(12, 8), RowShape(8, 8))]),
)
def test_every_term_sees_exactly_its_own_history(pairs, row_length, rows, shapes):
    examples = [Example.continuation(*pair, weight=at + 1.0) for at, pair in enumerate(pairs)]
    batches = pack(examples, row_length=row_length, rows=rows, unit=4, shapes=shapes)
    seen = []
    for batch in batches:
        for row, slot in np.argwhere(batch.values["weight"]):
            i, (tokens, position, end) = batch.parent[row, slot], (x[row] for x in batch.rows)
            visible = [j for j in range(len(tokens)) if j <= i < end[j]]
            assert position[visible].tolist() == list(range(len(visible)))
            history = [*tokens[visible], batch.values["target"][row, slot]]
            seen.append((batch.values["weight"][row, slot], history))
    expected = [
        (at + 1, prompt + response[: size + 1])
        for at, (prompt, response) in enumerate(pairs)
        for size in range(len(response))
    ]
    assert sorted(seen) == sorted(expected)
    actual_shapes = {(batch.rows.tokens.shape[1], batch.parent.shape[1]) for batch in batches}
    assert actual_shapes <= set(shapes) if shapes else len(actual_shapes) == 1


def test_a_tree_too_large_for_a_row_repeats_its_prompt_and_fills_rows_evenly():
    examples = [Example.continuation([9] * 10, [n] * 11, weight=1.0) for n in range(8)]
    batches = pack(examples, row_length=80, rows=1, unit=10)
    assert [batch.rows.tokens.shape for batch in batches] == [(1, 50)] * 2


@given(st.integers(1, 10**6))
def test_buckets_waste_at_most_a_quarter(size):
    assert size <= bucket(size) < max(1.25 * size, size) + 160
    assert bucket(bucket(size)) == bucket(size)


@given(st.lists(st.tuples(pieces, st.integers(1, 3)), min_size=1, max_size=12), st.integers(1, 20))
def test_a_bundle_lies_in_one_row_with_its_terms_adjacent(cases, row_length):
    examples = [
        replace(Example.continuation([5], tokens, bundle=number), bundle=number)
        for tokens, number in cases
    ]
    batches = pack(examples, row_length=row_length, rows=2, unit=4)
    rows = [row[row > 0].tolist() for batch in batches for row in batch.values["bundle"]]
    runs = [number for row in rows for number, _ in itertools.groupby(row)]
    assert sorted(runs) == sorted({number for _, number in cases})
    assert sum(map(len, rows)) == sum(len(tokens) for tokens, _ in cases)


def build_long_tailed_groups(seed, prompt_count, group_size=12):
    random = np.random.default_rng(seed)
    prompts = [random.integers(50000, size=random.integers(60, 120)) for _ in range(prompt_count)]
    lengths = np.ceil(random.lognormal(3.7, 1, (prompt_count, group_size))).clip(max=768)
    return [
        Example.continuation(prompt, random.integers(50000, size=int(length)), weight=1.0)
        for prompt, group in zip(prompts, lengths, strict=True)
        for length in group
    ]


def count_unique_tokens(examples):
    prompts = {example.tokens[: example.parent[0] + 1].tobytes() for example in examples}
    return sum(len(prompt) // 4 for prompt in prompts) + sum(len(e.parent) - 1 for e in examples)


@pytest.mark.parametrize(("prompt_count", "min_efficiency"), [(3, 0.88), (100, 0.95)])
def test_long_tailed_groups_fill_fixed_shapes(prompt_count, min_efficiency):
    shapes = StepLimits(prompt_count, 12, 768, 90, 120).plan_row_shapes(
        row_length=None, rows=1, unit=128, work_per_token=135 * 10**6
    )
    unique_tokens = padded_tokens = 0
    for seed in range(10):
        examples = build_long_tailed_groups(seed, prompt_count)
        batches = pack(examples, row_length=None, rows=1, shapes=shapes)
        assert {batch.rows.tokens.size for batch in batches} <= {shape.length for shape in shapes}
        unique_tokens += count_unique_tokens(examples)
        padded_tokens += sum(batch.rows.tokens.size for batch in batches)
    assert unique_tokens / padded_tokens > min_efficiency


def test_short_examples_fill_the_gaps_that_long_ones_leave():
    lengths = [6, 6, 6, 4, 4, 4]  # in this order, next-fit needs four rows
    examples = [Example.continuation([index] * n, [0]) for index, n in enumerate(lengths)]
    assert len(pack(examples, row_length=10, rows=1, unit=10)) == 3


def test_only_a_long_example_gets_a_row_above_row_length():
    shapes = StepLimits(8, 8, 16384).plan_row_shapes(
        row_length=1024, rows=1, unit=128, work_per_token=1
    )
    short = [Example.continuation([index] * 100, [0] * 400) for index in range(1, 5)]
    longest = Example.continuation([0] * 128, [0] * 16384)
    batches = pack([*short, longest], row_length=1024, rows=1, shapes=shapes)
    assert [batch.rows.tokens.size for batch in batches] == [16512, 1024, 1024]


def test_an_example_just_above_row_length_does_not_get_the_longest_row():
    shapes = StepLimits(8, 8, 16384).plan_row_shapes(
        row_length=2048, rows=1, unit=128, work_per_token=10**9
    )
    [batch] = pack(
        [Example.continuation([0] * 100, [0] * 2001)], row_length=2048, rows=1, shapes=shapes
    )
    assert batch.rows.tokens.size == 2176


@given(
    st.tuples(*[st.integers(1, 20000)] * 4), st.none() | st.integers(1, 9000), st.integers(1, 64)
)
def test_planned_shapes_decrease_and_hold_the_longest_example(sizes, row_length, rows):
    response_length, prompt_length = sizes[2:]
    limits = StepLimits(*sizes[:3], prompt_length // 2 + 1, prompt_length)
    shapes = limits.plan_row_shapes(
        row_length=row_length, rows=rows, unit=128, work_per_token=10**9
    )
    assert shapes[0].can_hold(RowShape(prompt_length + response_length, response_length))
    assert shapes == sorted(set(shapes), reverse=True)
    halving_count = (shapes[0].length // row_length).bit_length() if row_length else 0
    assert len(shapes) <= max(4, halving_count + 2)
