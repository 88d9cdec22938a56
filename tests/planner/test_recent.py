from vkfuse_plan.recent import Recent


def filled(*weights, **bounds):
    dropped = []
    cache = Recent(**bounds, discard=dropped.append)
    for number, weight in enumerate(weights):
        cache.put(number, f"value {number}", weight)
    return cache, dropped


def test_the_least_recently_used_goes_first():
    cache, dropped = filled(0, 0, 0, max_count=3)
    assert (cache.get(0), cache.get(7)) == ("value 0", None)
    cache.put(2, "replaced")
    cache.put(3, "new")
    assert dropped == ["value 1"] and sorted(cache.values()) == ["new", "replaced", "value 0"]


def test_weights_are_bounded_but_the_latest_always_stays():
    cache, dropped = filled(4, 4, 2, 1, max_count=9, max_weight=10)
    assert dropped == ["value 0"]
    cache.put("huge", "huge", 50)
    assert cache.values() == ["huge"]


def test_trimming_and_dropping_discard():
    cache, dropped = filled(*[1] * 8, max_count=8)
    cache.trim(1 / 2)
    cache.drop(lambda key: key % 2)
    assert sorted(cache.values()) == ["value 4", "value 6"]
    cache.trim(0)
    assert (len(cache), len(set(dropped))) == (0, 8)
