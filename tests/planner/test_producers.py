"""What a product computes as it reads, and what is stored for it."""

import pytest
from support.plans import lazy, planned_kinds
from support.quantised import shifted, stacked

import vkfuse as vf

E, F, M = "elementwise", "fused_matmul", "matmul_epilogue"


def scope():
    found = {"vf": vf, "shifted": shifted, "stacked": stacked, "row": lazy(1, 64), "rows": lazy(99, 64)}
    found |= {"w": lazy(64, 40), "s": lazy(40), "q": lazy(64, 40, dtype="int8"), "h": lazy(99, 64, dtype="float16")}
    found |= {"large": lazy(64, 2000), "other": lazy(64, 2000)}
    return found | {"packed": lazy(40, 32, dtype="uint8"), "blocks": lazy(40, 2), "heads": lazy(2, 64, 9)}


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("row @ q", [F]),
        ("h @ w", [F]),
        ("vf.tanh(rows @ (q * s) + s)", [F]),
        ("row @ shifted(vf, packed, blocks).T", [F]),
        ("stacked(vf, packed, blocks) @ row.T", [F]),
        ("row @ vf.repeat(heads, 3, axis=0)", [M]),
        ("row[:, :5] @ vf.repeat(heads[:, :5], 3, axis=0)", [M]),
        ("row @ (q * w[3])", [F]),
        ("row @ (v := q * s), row[:, ::-1] @ v", [F, F]),
        ("rows @ (v := q * s), rows[:, ::-1] @ v", [E, M, M]),
        ("row @ (v := q * s), v", [E, M]),
        ("row @ (w * s)", [E, M]),
        ("row @ (2 * large)", [F]),
        ("large.T / 3 @ row[0]", [F]),
        ("rows @ (2 * large)", [E, M]),
        ("row @ (large + other)", [E, M]),
        ("row @ vf.exp(large)", [E, M]),
        ("h @ w.astype('float16')", [E, M]),
        ("(h @ h.T).astype('float32') @ rows", [M, M]),
    ],
)
def test_which_operands_are_stored(outputs, expected):
    results = eval(f"[{outputs}]", scope())
    assert planned_kinds(*results) == expected
