"""The optimisers against their formulas in float64, and what a step costs."""

import pickle

import numpy as np
import pytest
from support.oracle import assert_same, assert_within, normal, wide

import vkfuse as vf
from vkfuse.optim import SGD, AdamW

pytestmark = pytest.mark.usefixtures("provider")
on_cpu = pytest.mark.providers("cpu")

RATES = [0.1, 0.05, 1.0, 0.02]
START = {"weight": normal(5, 3), "rest": (normal(4), None)}
GRADS = [{"rest": [normal(4, seed=n), None], "weight": normal(5, 3, seed=n)} for n in range(1, 5)]
DAMPENED, ADAMW = SGD(momentum=0.8, dampening=0.3, weight_decay=0.1), AdamW()


def expected(optimizer, x, grads):
    x, first, second = wide(x), 0, 0
    for step, (lr, grad) in enumerate(zip(RATES, map(wide, grads), strict=True), 1):
        if isinstance(optimizer, SGD):
            grad = grad + optimizer.weight_decay * x
            first = grad if step == 1 else optimizer.momentum * first + (1 - optimizer.dampening) * grad
            x = x - lr * (grad + optimizer.momentum * first if optimizer.nesterov else first)
        else:
            b1, b2 = optimizer.betas
            first, second = b1 * first + (1 - b1) * grad, b2 * second + (1 - b2) * grad**2
            x = x * (1 - lr * optimizer.weight_decay)
            x = x - lr * first / (1 - b1**step) / (np.sqrt(second / (1 - b2**step)) + optimizer.eps)
    return x


def check(optimizer, params):
    assert (list(params), type(params["rest"]), params["rest"][1]) == (["weight", "rest"], tuple, None)
    for pick in (lambda tree: tree["weight"], lambda tree: tree["rest"][0]):
        assert_within(pick(params), expected(optimizer, pick(START), map(pick, GRADS)), 2e-6)


@on_cpu
@pytest.mark.parametrize(
    "optimizer",
    [SGD(), SGD(momentum=0.9), SGD(momentum=0.9, nesterov=True), DAMPENED, ADAMW, AdamW(0, (0, 0.5), 0.1, 0)],
    ids=repr,
)
@pytest.mark.parametrize("wrapped", [lambda f: f, vf.jit], ids=["eager", "jit"])
def test_steps_follow_the_formula(optimizer, wrapped):
    params, state, update = START, optimizer.init(START), wrapped(optimizer.update)
    for lr, grads in zip(RATES, GRADS, strict=True):
        params, state = update(params, grads, state, lr=lr)
    check(optimizer, params)


@pytest.mark.parametrize("rate", [float, np.float64])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_step_is_one_plan_on_the_provider_whatever_its_number_and_rate(provider, rate, is_jitted):
    traces = []

    def update(*arguments):
        traces.append(None)
        return ADAMW.update(*arguments)

    params, state, step = START, ADAMW.init(START), vf.jit(update) if is_jitted else update
    marks = [vf.stats()]
    for lr, grads in zip(RATES, GRADS, strict=True):
        params, state = step(params, grads, state, rate(lr))
        marks.append(vf.stats())
    assert marks[-1]["plans_received"] == marks[1]["plans_received"]
    assert marks[-1]["plans_run"] - marks[0]["plans_run"] == len(RATES)
    ran = {name: count - marks[0]["groups_run"][name] for name, count in marks[-1]["groups_run"].items()}
    # One for each parameter, and one of a single element that counts the step.
    assert ran[provider] == sum(ran.values()) == len(RATES) * 3
    assert len(traces) == (1 if is_jitted else len(RATES))
    check(ADAMW, params)


@on_cpu
def test_a_model_of_many_parameters_is_still_one_plan_a_step():
    params = [vf.asarray(normal(2, seed=seed)) for seed in range(300)]
    state, before = ADAMW.init(params), vf.stats()["plans_run"]
    grads = vf.grad(lambda params: vf.stack(params).prod())(params)
    ADAMW.update(params, grads, state)
    assert vf.stats()["plans_run"] - before == 1


@on_cpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_parameter_without_dimensions_is_traced_once(dtype):
    traces, x = [], vf.ones((), dtype)
    state, step = ADAMW.init(x), vf.jit(lambda x, state: traces.append(None) or ADAMW.update(x, x, state))
    step(*step(x, state))
    assert len(traces) == 1


@on_cpu
def test_a_schedule_may_be_worked_out_inside_jit_or_be_resident():
    x, optimizer = vf.ones(2), SGD()
    step = vf.jit(lambda t: optimizer.update(x, x, {}, lr=np.cos(t) / 2)[0])
    assert_same(step(0.0), np.float32([0.5, 0.5]))
    assert_same(step(np.pi), np.float32([1.5, 1.5]))
    assert_same(optimizer.update(x, x, {}, lr=x.sum())[0], np.float32([-1, -1]))
    assert_same(SGD(np.float64(0.5)).update(x, x, {})[0], np.float32([0.5, 0.5]))


@on_cpu
def test_training_goes_on_from_a_state_that_was_pickled_or_published():
    params, state = START, ADAMW.init(START)
    for lr, grads in zip(RATES, GRADS, strict=True):
        state = dict(sorted(pickle.loads(pickle.dumps(state)).items(), reverse=True))
        vf.publish("step", state["step"])
        params, state = ADAMW.update(params, grads, state | {"step": vf.lookup("step")}, lr)
        vf.unpublish("step")
    check(ADAMW, params)
    assert_same(state["step"], np.int32(4))


@on_cpu
@pytest.mark.parametrize("optimizer", [SGD(1.0), AdamW(1e-4, weight_decay=0)], ids=repr)
def test_float16_parameters_gather_steps_that_are_below_their_precision(optimizer):
    x, grad = vf.ones(2, np.float16), vf.asarray([1e-4, 0], np.float16)
    state = optimizer.init(x)
    for _ in range(50):
        x, state = optimizer.update(x, grad, state)
    assert_same(x, np.float16([1 - 50e-4, 1]))


@pytest.mark.parametrize("optimizer", [SGD(weight_decay=0.1), DAMPENED, ADAMW], ids=repr)
@pytest.mark.parametrize("wrapped", [lambda f: f, vf.jit], ids=["eager", "jit"])
def test_a_parameter_without_a_gradient_sits_the_step_out(optimizer, wrapped):
    params, state, update = START, optimizer.init(START), wrapped(optimizer.update)
    for lr, grads in zip(RATES, GRADS, strict=True):
        params, state = update(params, grads | {"rest": None}, state, lr)
        params, state = update(params, None, state, lr)
        params, state = update(params, grads | {"weight": None}, state, lr)
    check(optimizer, params)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_frozen_parameter_costs_no_group_and_is_no_alias(provider, dtype):
    params = [vf.asarray(normal(3, seed=seed), dtype) for seed in range(5)]
    state, grads = ADAMW.init(params), [None, None, None, None, params[0]]
    before = vf.stats()["groups_run"][provider]
    updated, state = ADAMW.update(params, grads, state)
    assert vf.stats()["groups_run"][provider] - before == 2
    updated[0][...] = 0
    assert_same(params[0], normal(3).astype(dtype))


def test_a_huge_gradient_still_moves_adamw():
    x, optimizer = vf.ones(2), AdamW(0.25, weight_decay=0)
    assert_within(optimizer.update(x, np.float32([1e20, -1e20]), optimizer.init(x))[0], [0.75, 1.25], 1e-6)


@on_cpu
def test_an_update_can_be_differentiated():
    def final(lr):
        return SGD().update(vf.asarray(3.0), vf.asarray(2.0), {}, lr)[0] ** 2

    assert float(vf.grad(final)(0.5)) == -8


@on_cpu
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SGD(-1), ValueError, "SGD: lr must not be negative, not -1"),
        (lambda: SGD(nesterov=True), ValueError, "nesterov needs momentum"),
        (lambda: AdamW(betas=(0.9, 1)), ValueError, "betas must be"),
        (lambda: AdamW(eps=np.nan), ValueError, "eps must not"),
        (lambda: ADAMW.init([vf.arange(2)]), TypeError, "real floats, not int64"),
        (lambda: SGD().update(START, GRADS[0], {}, -0.1), ValueError, "lr must not be negative"),
        (lambda: SGD().update(START, GRADS[0], {}, vf.ones(2)), ValueError, "lr must be one real number"),
        (lambda: SGD().update(START, {"weight": 1}, {}), ValueError, "grads must be a dict with the keys"),
        (lambda: SGD().update(START, START | {"rest": []}, {}), ValueError, r"grads\['rest'\] must be .* of 2"),
        (lambda: SGD().update(vf.ones(3), vf.ones(1), {}), ValueError, r"\(1,\) for a parameter of shape \(3,\)"),
        (lambda: vf.jit(lambda lr: SGD().update(1.0, 1.0, {}, lr))(-0.1), ValueError, "lr must not be negative"),
        (lambda: vf.jit(SGD)(0.1), vf.TracingError, "pass a changing lr to update"),
        (lambda: AdamW([vf.ones(3)]), TypeError, "parameters go to init and update"),
        (lambda: SGD().init(iter([vf.ones(3)])), TypeError, "not a list_iterator"),
        (lambda: SGD().update(vf.ones(3), vf.ones(3) * 1j, {}), TypeError, "grads must be real"),
        (lambda: SGD(momentum=1).update(1.0, 1.0, {"momentum_buffer": None}), ValueError, "momentum_buffer has None"),
        (lambda: ADAMW.update(START, GRADS[0], DAMPENED.init(START)), ValueError, "state must be init's dict"),
    ],
)
def test_bad_calls_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
