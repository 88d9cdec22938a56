"""What no later call could repeat is an error at the line that does it."""

import datetime
import os
import random
import secrets
import time
import traceback
import types
import uuid

import numpy as np
import pytest

import vkfuse as vf

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("provider")]

rng, legacy, pythons = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
held = types.SimpleNamespace(rngs={"a": rng}, draw=rng.normal, clock=time.monotonic, items=iter(range(99)))
batches = (number for number in range(99))


class Stamp:
    def __init__(self, reading):
        self.reading = reading


DRAWS = [
    lambda: random.random(),
    lambda: random.gauss(0, 1),
    lambda: random.choice([1, 2]),
    lambda: pythons.randrange(5),
    lambda: random.Random().random(),
    lambda: random.SystemRandom().random(),
    lambda: np.random.rand(),  # noqa: NPY002
    lambda: np.random.normal(size=3),  # noqa: NPY002
    lambda: np.random.default_rng().random(),
    lambda: rng.random(),
    lambda: rng.spawn(1)[0].random(),
    lambda: np.random.default_rng(rng).random(),
    lambda: legacy.rand(),
    lambda: np.random.RandomState(None).rand(),
    lambda: held.rngs["a"].random(3),
    lambda: held.draw(),
    lambda: os.urandom(1)[0],
    lambda: secrets.randbelow(5),
    lambda: uuid.uuid4().int % 5,
]
READINGS = [
    lambda: time.time(),
    lambda: 1 if time.perf_counter_ns() % 2 else 2,
    lambda: held.clock(),
    lambda: getattr(time, "TIME".lower())(),
    lambda: Stamp(time.time()).reading,
    lambda: vars(each := Stamp(time.time()))["reading"] + bool(each),
    lambda: datetime.datetime.now().second,
    lambda: datetime.date.today().day,
    lambda: vf.random.default_rng(int(time.time())).random(),
]
ITEMS = [
    lambda: next(batches),
    lambda: next(held.items),
    lambda: batches.send(None),
    lambda: [each for each, _ in zip(held.items, "a", strict=False)],
]


@pytest.mark.parametrize(
    ("read", "cure"),
    [
        *((each, "vf.random.default_rng") for each in DRAWS),
        *((each, "read it outside") for each in READINGS),
        *((each, "pass the items") for each in ITEMS),
    ],
)
def test_the_error_names_the_line_and_the_cure(read, cure):
    jitted = vf.jit(lambda x: x + read())
    for _ in range(2):
        with pytest.raises(vf.TracingError, match=cure) as caught:
            jitted(vf.zeros(3))
        last = traceback.extract_tb(caught.tb)[-1]
        assert (last.filename, last.lineno) == (__file__, read.__code__.co_firstlineno)


def test_a_generator_that_the_function_seeds_is_no_error():
    def seeding_the_captured():
        legacy.seed(1)
        return legacy.rand()

    kinds = np.random.default_rng, np.random.RandomState, random.Random
    for draw in (seeding_the_captured, *(lambda kind=kind: kind(1).random() for kind in kinds)):
        jitted = vf.jit(lambda x, draw=draw: x + draw())
        assert [jitted(np.zeros(1)).item() for _ in range(3)] == [draw()] * 3


def test_numpys_generator_seeds_ours_anew_in_each_call():
    def draws(wrapper):
        source = np.random.default_rng(0)
        function = wrapper(lambda: vf.random.default_rng(source).random(2))
        return [function().tolist() for _ in range(3)]

    assert draws(vf.jit) == draws(lambda function: function)


def test_publishing_is_refused():
    weights = vf.ones(2)
    for effect in (lambda: vf.publish("weights", weights), lambda: vf.unpublish("weights")):
        with pytest.raises(vf.TracingError, match="publish outside"):
            vf.jit(effect)()


def test_replacing_a_captured_array_is_refused():
    model = types.SimpleNamespace(weights=vf.ones(2))

    def step(x):
        model.weights = model.weights - x

    with pytest.raises(vf.TracingError, match="return the new one"):
        vf.jit(step)(vf.ones(2))


def test_a_function_with_state_is_never_run_twice_for_one_call():
    model = types.SimpleNamespace(step=0)

    def function(rate):
        model.step += 1
        return model.step * isinstance(rate, float)

    with pytest.raises(vf.TracingError, match="type or identity"):
        vf.jit(function)(0.5)
