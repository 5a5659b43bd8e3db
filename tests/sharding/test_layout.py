import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.errors import UserError
from reasonjax.hub.cards import read_card
from reasonjax.nn.fit import choose_layout, choose_rollout_layout
from reasonjax.sharding.layout import Layout, all_layouts, parse_layout
from tests import tiny


def test_names_and_sizes():
    assert parse_layout("fsdp-tensor4", 64) == Layout(fsdp=16, tensor=4)
    assert parse_layout(" tensor = 2, data=all", 8) == Layout(data=4, tensor=2)


def test_every_layout_reads_back_from_its_text():
    layouts = all_layouts(8)
    assert len(set(layouts)) == 20  # three factors of two among four axes
    assert [parse_layout(str(layout), 8) for layout in layouts] == layouts


@given(st.lists(st.sampled_from(["fsdp", "data", "=", ",", "2", "4", "0", "-", "all", "²"])))
def test_any_text_gives_a_fitting_layout_or_a_clear_error(parts):
    try:
        assert parse_layout("".join(parts), 8).devices == 8
    except UserError as error:
        assert "ayout" in str(error)


def test_auto_keeps_fsdp_inside_a_slice_and_within_the_width():
    assert choose_layout("auto", tiny.SPEC, 16, slices=2) == Layout(data=2, fsdp=8)
    assert choose_layout("auto", tiny.SPEC, 256) == Layout(data=8, fsdp=32)


def test_a_layout_that_cannot_divide_the_model_lists_those_that_can():
    with pytest.raises(UserError, match=r"2 key-value heads.*These can: fsdp=4; data=2,fsdp=2"):
        choose_layout("tensor=4", tiny.SPEC, 4)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("qwen2.5-1.5b", Layout(data=128, tensor=2)),  # 3 GB of weights, against a target of 2 GB
        ("qwen3-8b", Layout(data=32, tensor=8)),  # 16.4 GB
        (
            "llama3.1-70b",
            Layout(data=32, tensor=8),
        ),  # 141 GB, and only 8 key-value heads to split by
    ],
)
def test_rollout_splits_the_weights_until_the_kv_pool_has_room(card, expected):
    assert choose_rollout_layout(read_card(card).spec, Layout(fsdp=256), 32e9) == expected
