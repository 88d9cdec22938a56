"""With no room on the host to spill to, a request past `memory_limit` fails alone, and leaves nothing behind."""

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS

import vkfuse as vf

MEBIBYTE = 1 << 18  # in float32 elements


@pytest.fixture(scope="module", autouse=True, params=GPU_PROVIDERS)
def daemon(request, start_module_daemon):
    return start_module_daemon(request.param, memory_limit="16MiB", host_memory_limit="2MiB")


@pytest.fixture(autouse=True)
def afterwards_all_the_memory_is_there():
    bystander = vf.asarray(np.float32([1, 2]))
    yield
    assert bystander.tolist() == [1, 2]
    del bystander
    assert vf.asarray(np.ones(15 * MEBIBYTE, np.float32)).numpy().all()


def test_an_upload():
    x = vf.asarray(np.ones(17 * MEBIBYTE, np.float32))
    with pytest.raises(vf.OutOfMemory, match="do not fit") as caught:
        x.sum().item()
    assert isinstance(caught.value, MemoryError)
    assert vf.stats()["resident_bytes"] == 8


def test_a_group_in_the_middle_of_a_plan():
    column = vf.asarray(np.ones((2500, 300), np.float32))
    failing, fine = ((column * 2) @ column.T).max(), column.max()
    vf.eval(failing, fine)
    with pytest.raises(vf.OutOfMemory):
        failing.item()
    assert fine.item() == 1
    assert vf.stats()["resident_bytes"] == 8 + column.nbytes + fine.nbytes


def test_a_plan_needs_room_only_for_what_is_live_at_once():
    x = vf.asarray(np.ones(3 * MEBIBYTE, np.float32))
    with vf.fusion(False):
        for _ in range(20):
            x = x + 1
        assert x.numpy().min() == 21


def test_a_read_that_found_no_room_can_be_tried_again():
    x, hog = vf.asarray(np.ones(5 * MEBIBYTE, np.float32)), vf.asarray(np.ones(7 * MEBIBYTE, np.float32))
    x += 1
    shifted = x - x.mean()
    with pytest.raises(vf.OutOfMemory):
        shifted.numpy()
    del hog
    assert (np.unique(shifted.numpy()).tolist(), x.max().item()) == ([0], 2)


def test_a_tiny_array_leaves_most_of_the_limit_to_a_large_one():
    assert vf.asarray(np.ones(14 * MEBIBYTE, np.float32)).numpy().all()
