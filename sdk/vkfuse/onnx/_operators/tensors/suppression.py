"""Non-maximum suppression. It runs on the host: each choice depends on those before, and their number is a length."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.values import Known, Operators


def _survivors(low: NDArray[Any], high: NDArray[Any], waiting: NDArray[Any], limit: int, overlap: float) -> list[int]:
    """Of the boxes `waiting`, best first, those that no better survivor overlaps. `low` and `high` are corners."""
    areas, kept = (high - low).prod(axis=1), list[int]()
    while waiting.size and len(kept) < limit:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])
        shared = sides.clip(0).prod(axis=1)
        with np.errstate(all="ignore"):  # boxes without area give NaN, and suppress nothing
            waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > overlap)]
    return kept


def non_max_suppression(
    boxes: Known, scores: Known, max_per_class: Known | None = None, iou_threshold: Known | None = None,
    score_threshold: Known | None = None, *, center_point_box: Literal[0, 1] = 0,
) -> Array:  # fmt: skip
    """Rows of (batch, class, box)."""
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(
            f"NonMaxSuppression: shapes {boxes.shape} and {scores.shape} must be (batch, n, 4) and (batch, classes, n)"
        )
    limit = 0 if max_per_class is None else max_per_class.item()
    overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    is_candidate = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    rows = []
    for batch, kind in np.argwhere(is_candidate.any(axis=2)):
        candidates = np.flatnonzero(is_candidate[batch, kind])
        ranked = candidates[np.argsort(-scores[batch, kind, candidates], kind="stable")]
        rows += [(batch, kind, box) for box in _survivors(low[batch], high[batch], ranked, limit, overlap)]
    return vf.asarray(np.array(rows, np.int64).reshape(-1, 3))


OPERATORS: Operators = {"NonMaxSuppression": {10: non_max_suppression}}
