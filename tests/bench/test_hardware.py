import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

from reasonjax.bench.hardware import CHIPS, parse_pod, pod_of
from reasonjax.errors import UserError


@pytest.mark.parametrize(
    ("name", "chips", "devices"),
    [
        ("v4-8", 4, 4),
        ("v5litepod-16", 16, 16),
        ("v5e-16", 16, 16),
        ("v5p-256", 128, 128),
        ("v6e-256", 256, 256),
        ("tpu7x-256", 128, 256),
    ],
)
def test_names_count_cores_or_chips(name, chips, devices):
    pod = parse_pod(name)
    assert (pod.chips, pod.devices) == (chips, devices)
    assert parse_pod(name, slices=3).devices == 3 * devices
    assert pod_of(pod.chip.kinds[0], 3 * devices, slices=3) == parse_pod(name, slices=3)


@pytest.mark.parametrize(
    ("name", "slices", "remedy"),
    [
        ("v6e", 1, "such as v6e-256"),
        ("v9-8", 1, "v5p-N"),
        ("v6e-0", 1, "such as"),
        ("v5p-7", 1, "counts cores"),
        ("v6e-512", 1, "--slices"),
        ("v6e-8", 0, "--slices"),
        ("v6e-8", 10**400, "--slices"),
    ],
)
def test_impossible_pods_are_refused(name, slices, remedy):
    with pytest.raises(UserError, match=remedy):
        parse_pod(name, slices)


@given(st.text() | st.from_regex(r"(v4|v5p|v6e|7x)-\d{1,5}", fullmatch=True))
def test_any_name_is_a_pod_or_a_clear_error(name):
    try:
        pod = parse_pod(name)
    except UserError:
        return
    assert pod.chips * pod.chip.counted == int(name.split("-")[1])


@pytest.mark.parametrize("name", CHIPS)
def test_peaks_agree_with_jax(name):
    version = getattr(pltpu.ChipVersion, f"TPU_{name.removeprefix('tpu').upper()}")
    core, chip = pltpu.get_tpu_info_for_chip(version, 1), CHIPS[name]
    assert chip.flops == pytest.approx(chip.counted * core.bf16_ops_per_second, rel=0.01)
    assert chip.memory == pytest.approx(chip.counted * core.hbm_capacity_bytes, rel=0.02)


@pytest.mark.parametrize(
    ("name", "devices", "bandwidth"),
    [
        ("v6e-256", 256, 2 * 180e9),  # two rings
        ("v6e-256", 16, 180e9),  # one ring
        ("v6e-256", 8, 90e9),  # half of an axis is a line
        ("v6e-64", 64, 2 * 90e9),  # an 8 x 8 slice has no rings
        ("v5p-128", 64, 3 * 180e9),  # a whole cube
        ("tpu7x-128", 128, 3 * 200e9 / 2),  # two devices share a chip's links
    ],
)
def test_a_large_gather_runs_at_the_speed_of_its_links(name, devices, bandwidth):
    assert parse_pod(name).gather_seconds(1e9, devices) == pytest.approx(1e9 / bandwidth)


def test_a_small_gather_waits_for_its_hops():
    assert parse_pod("v6e-256").gather_seconds(1, 8) == pytest.approx(7e-6)
