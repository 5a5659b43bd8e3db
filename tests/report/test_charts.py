import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasonjax.report.charts import charts_by_section, number, windows
from reasonjax.report.runs import Run


def chart(metric, values):
    metrics = {"step": np.arange(1.0, len(values) + 1), metric: np.array(values, float)}
    ((only,),) = charts_by_section([Run("run", "sft", {}, metrics, None, [])]).values()
    return only


def test_a_window_has_the_mean_and_range_of_its_finite_values():
    series = windows(np.arange(1, 8), np.array([1, 2, 9, np.nan, 4, 6, 5]), width=3)
    assert series.first.tolist() == [1, 5, 7]
    assert series.last.tolist() == [3, 6, 7]
    assert series.mean.tolist() == [4, 5, 5]
    assert series.low.tolist() == [1, 4, 5]
    assert series.high.tolist() == [9, 6, 5]


def test_points_lie_where_the_ticks_say():
    drawn = chart("kl", [0, 5, 10, 2.5])
    assert [label for _, label in drawn.y.ticks] == ["0", "2", "4", "6", "8", "10"]
    assert drawn.lines[0].points == "25.0,100.0 50.0,50.0 75.0,0.0 100.0,75.0"


def test_a_slow_first_step_does_not_flatten_the_rest():
    drawn = chart("step_seconds", [100, 1, 0.1])
    assert drawn.y.ticks == [(0, "0.1"), (33.3, "1"), (66.7, "10"), (100, "100")]
    assert "log scale" in drawn.title


@given(
    st.sampled_from(["loss", "kl", "accuracy"]),
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5),
    st.sampled_from([1, 70]),
)
def test_any_values_fit_the_plot_and_its_ticks_differ(metric, values, repeats):
    drawn = chart(metric, values * repeats)
    (line,) = drawn.lines
    places = np.array(f"{line.points} {line.band}".replace(",", " ").split(), float)
    assert ((places >= 0) & (places <= 100)).all()
    for axis in (drawn.x, drawn.y):
        assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (0, "0"),
        (0.12345, "0.123"),
        (1e-6, "1e-6"),
        (999.7, "1k"),
        (-2.5e6, "-2.5M"),
        (1e20, "1e+20"),
    ],
)
def test_numbers_are_short(value, shown):
    assert number(value) == shown
