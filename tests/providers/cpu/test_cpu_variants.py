"""The `cpu` provider's block sizes, threads and staged forms."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.oracle import SUM, VARIANCE, assert_product, assert_same, assert_within, normal, whole, wide
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_providers.cpu.blocks import Threads
from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.tuning import FAMILIES
from vkfuse_settings import Settings

# More than the largest block, and a multiple of none.
X, COUNTS = normal(2711, 101) + 5, whole(2711, 101)
CENTRED = wide(X) - wide(X).mean(0)
VARIANTS = [(family, name) for family in ("cpu_block", "cpu_threads", "fusion") for name in FAMILIES[family]]


def run(variants, function, x):
    """The result of a function that makes one group, and the variants that it ran in."""
    plan = plan_of(function(lazy(*x.shape)))
    (call,), (slot,) = plan.calls, plan.slots[1:]
    provider, out = CpuProvider(Settings(variants=variants)), np.full(slot.nbytes, 0xFF, np.uint8)
    task = provider.prepare(call.group)
    for waiting in filter(None, task([x.view(np.uint8).ravel()], [out], [])):
        waiting.result()
    provider.close()
    return out.view(slot.dtype), str(task.choices).split(",")


@pytest.mark.parametrize(("family", "name"), VARIANTS)
def test_every_variant_gives_right_answers(family, name):
    used = set()

    def result(function, x):
        values, choices = run({family: name}, function, x)
        used.update(choices)
        return values

    for exact in (
        lambda x: x * x + x[::-1],
        lambda x: x.sum(0),
        lambda x: x.sum(1),
        lambda x: x.argmax(),
        lambda x: x.cumsum(0),
        lambda x: x - x.max(1, keepdims=True),
        lambda x: x[:, :50].T @ x + x[:50],
    ):
        assert_same(result(exact, COUNTS), exact(COUNTS).ravel())
    assert_same(result(vf.sort, COUNTS), np.sort(COUNTS).ravel())
    assert_within(result(lambda x: x.var(0), X), variances := CENTRED.var(0), VARIANCE * variances)
    assert_within(result(lambda x: x.mean(), X), [wide(X).mean()], SUM * np.abs(X).mean())
    magnitudes = np.abs(CENTRED.T) @ np.abs(CENTRED) / (len(X) - 1)
    assert_product(result(vf.cov, X), np.cov(CENTRED.T).ravel(), magnitudes.ravel())
    assert {each for each in used if each.startswith(family)} == {f"{family}={name}"}


def test_a_profile_is_made_once_and_outlives_the_daemon(start_daemon, tmp_path):
    def variants_after_running(rows):
        x = vf.asarray(COUNTS[:rows])
        assert_same((x * x).sum(0), (COUNTS[:rows] ** 2).sum(0))
        (group,) = vf.explain((x * x).sum(0)).groups
        return group.variants

    settings = {"selection": "profile", "variants": "cpu_threads=one", "cache_dir": tmp_path}
    first = start_daemon(**settings)
    assert vf.explain(vf.asarray(COUNTS).max(1)).groups[0].variants == "to be timed"
    chosen = variants_after_running(2711)
    assert chosen.startswith("cpu_threads=one,cpu_block=")
    assert (variants_after_running(2701), vf.stats()["groups_profiled"]) == (chosen, 1)
    first.stop()
    start_daemon(**settings)
    assert (variants_after_running(2711), vf.stats()["groups_profiled"]) == (chosen, 0)
    variants_after_running(301)
    assert vf.stats()["groups_profiled"] == 1


def test_a_group_does_not_wait_for_helpers_that_other_groups_keep_busy():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(release.wait, 60)
        assert list(Threads(pool, 2).map(str, range(3))) == ["0", "1", "2"]
        assert not busy.done()
        release.set()


def test_a_helpers_failure_is_the_groups():
    both, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def work(_):
        both.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with ThreadPoolExecutor(1) as pool, pytest.raises(MemoryError):
        Threads(pool, 2).each(work, range(2))
