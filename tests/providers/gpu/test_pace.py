import pytest

from vkfuse_providers.gpu.runtime.pace import SLICE_S, Pace


def _run_slices(pace, speed, count):
    for _ in range(count):
        work = pace.work_per_s * SLICE_S
        pace.learn(work, 0, work / speed)


@pytest.mark.parametrize("is_hardware", [False, True])
@pytest.mark.parametrize("speed", [2e7, 1e9, 3e12])
def test_the_estimate_finds_the_speed(is_hardware, speed):
    pace = Pace(is_hardware=is_hardware)
    _run_slices(pace, speed, 8)
    assert pace.work_per_s == pytest.approx(speed, rel=0.25)


def test_stalls_of_tiny_submissions_change_nothing():
    pace = Pace(is_hardware=True)
    before = pace.work_per_s
    for _ in range(20):
        pace.learn(100, 4e-6, 0.5)
    assert pace.work_per_s == before


def test_one_stall_costs_a_factor_of_four_for_a_while():
    pace = Pace(is_hardware=True)
    _run_slices(pace, 1e12, 20)
    pace.learn(1e6, 4e-6, 10)
    _run_slices(pace, 1e12, 15)
    assert pace.work_per_s == pytest.approx(1e12 / 4)
    _run_slices(pace, 1e12, 1)
    assert pace.work_per_s == pytest.approx(1e12)


def test_the_estimate_recovers_from_any_number_of_stalls():
    pace = Pace(is_hardware=False)
    for _ in range(100):
        pace.learn(1e5, 4e-6, 10)
    _run_slices(pace, 1e9, 20)
    assert pace.work_per_s == pytest.approx(1e9, rel=0.25)


def test_a_new_kernel_starts_with_small_slices_and_soon_has_full_ones():
    pace = Pace(is_hardware=False)
    _run_slices(pace, 1e9, 20)
    pace.expect_new_kernel()
    assert pace.work_per_s <= 1e9 / 16
    _run_slices(pace, 1e9, 3)
    assert pace.work_per_s == pytest.approx(1e9, rel=0.25)
