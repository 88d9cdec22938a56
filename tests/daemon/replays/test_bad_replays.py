"""A run that makes no sense gets the same error whether or not its plan is being replayed, and changes nothing."""

import pytest
from support.oracle import whole
from support.replays import RawPlan, replayed, upload

pytestmark = pytest.mark.parametrize("_audited", ["vulkan"], indirect=True)
X, W = whole(6, 6), whole(6, 6, seed=1)
PLAN = RawPlan(0, lambda x, w: ((x @ w @ w) * 3, x @ w), X, W)
_, _, (_X, _), _SCALARS, ((_FIRST, _), (_SECOND, _)), _, _ = PLAN.run([1, 0], [0, 0])


def run(inputs=(1, 0), outputs=((_FIRST, 20),), scalars=_SCALARS, donated=(), plan_id=0):
    return ["run", plan_id, inputs[:: 1 if _X else -1], scalars, outputs, [], donated]


BAD = {
    "no such plan": run(plan_id=1),
    "no such input": run((9, 0)),
    "no such weight": run((1, 9)),
    "too few": run((1,)),
    "too many": run((1, 0, 0)),
    "another size": run((3, 0)),
    "another dtype": run((4, 0)),
    "a weight of another size": run((1, 3)),
    "half uploaded": run((5, 0)),
    "no scalar": run(scalars=[]),
    "a short scalar": run(scalars=[bytes(3)]),
    "an id in use": run(outputs=[(_FIRST, 1)]),
    "an id twice": run(outputs=[(_FIRST, 20), (_SECOND, 20)]),
    "a slot twice": run(outputs=[(_FIRST, 20), (_FIRST, 21)]),
    "an input's slot": run(outputs=[(0, 20)]),
    "no such slot": run(outputs=[(99, 20)]),
}


def set_up(client):
    half = ["upload", 5, ["float32", 36], 0, bytes(16)]
    client.do(PLAN.define, upload(0, W), upload(1, X), upload(2, X), upload(3, X[0]), upload(4, X.astype("i4")), half)
    return client


@pytest.mark.parametrize("name", BAD)
def test_the_error_is_that_of_a_first_run(new_client, name):
    expected = set_up(new_client()).ask(BAD[name])[1]
    assert expected[0] == "ProtocolError"
    client = set_up(new_client())
    with replayed(2):
        client.do(*[run((x, 0), [(_FIRST, 10 + number)]) for number, x in enumerate((2, 1, 2))])
    with replayed(0) as change:
        assert [client.ask(BAD[name])[1] for _ in range(3)] == [expected] * 3
    assert change["arrays"] <= 0
    client.do(run(outputs=[(_FIRST, 13)]))
    with replayed():
        client.do(run())
    client.check(20, X @ W @ W * 3)


def test_a_donation_of_no_input_is_passed_over(client):
    set_up(client).do(*[run(outputs=[(_FIRST, each)], donated=[7]) for each in (10, 11, 12)])
    client.check(12, X @ W @ W * 3)


def test_a_plan_id_that_is_defined_again(client):
    other = RawPlan(0, lambda x, w: ((x @ w @ x) * 3, x @ w), X, W)
    set_up(client)
    with replayed(4):
        client.do(*[PLAN.run([1, 0], [each, None]) for each in (10, 11, 12)])
        client.do(other.define, *[other.run([1, 0], [each, None]) for each in (13, 14, 15)])
    client.check(12, X @ W @ W * 3)
    client.check(15, X @ W @ X * 3)
