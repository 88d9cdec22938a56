"""Every composite that has a definition in primitives. Recognisers are asked in this order."""

from vkfuse_plan.composites import (
    attention,
    attention_gradient,
    covariance,
    explained_variance,
    image_normalize,
    power_step,
    true_positions,
    windows,
)

COMPOSITES = {
    each.name: each
    for each in (
        attention.ATTENTION,
        attention_gradient.ATTENTION_GRADIENT,
        image_normalize.IMAGE_NORMALIZE,
        covariance.COVARIANCE,
        power_step.POWER_STEP,
        explained_variance.EXPLAINED_VARIANCE,
        windows.WINDOW_SUM,
        windows.WINDOW_RANK,
        true_positions.TRUE_POSITIONS,
    )
}
