"""The planner's arithmetic, against the packer itself."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.batch import Example, pack
from reasonjax.bench.lengths import sample_lengths
from reasonjax.bench.shapes import estimate_packing, get_step_limits
from reasonjax.bench.workload import Workload
from reasonjax.sharding.layout import Layout, all_layouts

workloads = st.builds(
    Workload,
    prompts_per_step=st.integers(1, 8),
    group_size=st.integers(2, 8),
    prompt_tokens=st.integers(1, 400),
    max_tokens=st.integers(2, 400),
    row_length=st.integers(1, 3000),
    rows_per_device=st.integers(1, 2),
    rollout=st.booleans(),
)
layouts = st.sampled_from(all_layouts(1) + all_layouts(8))


def pack_workload(work, layout, parameter_count):
    """Return the sizes of the micro-batches that `pack` builds from real examples."""
    lengths = sample_lengths(work.samples, work.mean_length, work.max_tokens)
    examples = [
        Example.continuation([index // work.group] * work.prompt_tokens, [index] * length)
        for index, length in enumerate(lengths)
    ]
    rows, shapes = work.rows_per_device * layout.data * layout.fsdp, []
    if limits := get_step_limits(work):
        work_per_token = work.rows_per_device * parameter_count
        shapes = limits.plan_row_shapes(
            row_length=work.row_length, rows=rows, unit=128, work_per_token=work_per_token
        )
    batches = pack(examples, row_length=work.row_length, rows=rows, shapes=shapes)
    row_lengths = [batch.rows.tokens.shape[1] for batch in batches]
    slot_count = sum(batch.parent.shape[1] for batch in batches)
    return len(batches), sum(row_lengths), slot_count, max(row_lengths)


@given(workloads, layouts, st.sampled_from([10**3, 10**9]))
def test_packing_is_the_packers(work, layout, parameter_count):
    expected = pack_workload(work, layout, parameter_count)
    assert estimate_packing(work, layout, parameter_count) == expected


def test_packing_of_a_pod_sized_step_is_the_packers():
    work, layout = Workload(), Layout(fsdp=256)
    assert estimate_packing(work, layout, 10**9) == pack_workload(work, layout, 10**9)


def test_packing_of_long_tailed_lengths_is_close_to_the_packers():
    work = Workload(prompts_per_step=128, prompt_tokens=64, max_tokens=2048, mean_tokens=500)
    layout = Layout(fsdp=8)
    expected = pack_workload(work, layout, 10**9)
    assert estimate_packing(work, layout, 10**9) == pytest.approx(expected, rel=0.15)
