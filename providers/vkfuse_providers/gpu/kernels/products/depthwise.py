"""Dispatches for convolutions whose groups have too few filters to fill a tile, as depthwise ones do."""

import math

from vkfuse_plan import plan
from vkfuse_providers.gpu.codegen.geometry import Geometry, Mode
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.products.product import Product, write_product

# Without tiles, each term is a load from the cache. In bytes of memory traffic:
_WORK_PER_DIRECT_TERM = 2


def convolve_directly(program: Program, group: plan.ConvolutionGroup, product: Product, outputs: Slots) -> None:
    source, text = write_product(program, "convolve.comp", product, outputs)
    geometry = Geometry(product.spaces, source.accesses)
    modes = geometry.single_modes(2)
    modes[-len(outputs) :] = [Mode.GATHER] * len(outputs)
    stack, m, n = map(math.prod, product.spaces)
    tiles = -(-n // (4 * program.threads))
    words = geometry.words([m, n, product.k, tiles])
    work = stack * m * tiles * 4 * program.threads * (product.k * _WORK_PER_DIRECT_TERM + 4)
    source.dispatch(text, geometry.constants(modes), words, stack * m * tiles, work)
