"""scipy.ndimage's filters, morphology and interpolation, on arrays that stay in the daemon."""

from vkfuse.ndimage import _host

from vkfuse.ndimage._binary import (  # isort: skip
    binary_closing, binary_dilation, binary_erosion, binary_fill_holes, binary_hit_or_miss, binary_opening,
    binary_propagation, generate_binary_structure, iterate_structure,
)  # fmt: skip
from vkfuse.ndimage._fourier import fourier_gaussian, fourier_shift, fourier_uniform
from vkfuse.ndimage._geometry import affine_transform, map_coordinates, rotate, shift, zoom

from vkfuse.ndimage._grey import (  # isort: skip
    black_tophat, grey_closing, grey_dilation, grey_erosion, grey_opening, morphological_gradient,
    morphological_laplace, white_tophat,
)  # fmt: skip
from vkfuse.ndimage._linear import (  # isort: skip
    convolve, convolve1d, correlate, correlate1d, gaussian_filter, gaussian_filter1d, gaussian_gradient_magnitude,
    gaussian_laplace, generic_gradient_magnitude, generic_laplace, laplace, prewitt, sobel, uniform_filter,
    uniform_filter1d,
)  # fmt: skip
from vkfuse.ndimage._ranks import (  # isort: skip
    maximum_filter, maximum_filter1d, median_filter, minimum_filter, minimum_filter1d, percentile_filter, rank_filter,
)  # fmt: skip
from vkfuse.ndimage._regions import mean, standard_deviation, sum_labels, variance
from vkfuse.ndimage._splines import spline_filter, spline_filter1d

sum = sum_labels

__all__ = [
    "affine_transform", "binary_closing", "binary_dilation", "binary_erosion", "binary_fill_holes",
    "binary_hit_or_miss", "binary_opening", "binary_propagation", "black_tophat", "convolve", "convolve1d", "correlate",
    "correlate1d", "fourier_gaussian", "fourier_shift", "fourier_uniform", "gaussian_filter", "gaussian_filter1d",
    "gaussian_gradient_magnitude", "gaussian_laplace", "generate_binary_structure", "generic_gradient_magnitude",
    "generic_laplace", "grey_closing", "grey_dilation", "grey_erosion", "grey_opening", "iterate_structure", "laplace",
    "map_coordinates", "maximum_filter", "maximum_filter1d", "mean", "median_filter", "minimum_filter",
    "minimum_filter1d", "morphological_gradient", "morphological_laplace", "percentile_filter", "prewitt",
    "rank_filter", "rotate", "shift", "sobel", "spline_filter", "spline_filter1d", "standard_deviation", "sum",
    "sum_labels", "uniform_filter", "uniform_filter1d", "variance", "white_tophat", "zoom",
]  # fmt: skip
__all__ += _host.NAMES
globals().update({name: _host.on_host(name) for name in _host.NAMES})
