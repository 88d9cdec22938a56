"""The step that reverses an FFT."""

from vkfuse._autodiff.rules.steps import Step
from vkfuse_plan import graph, layout
from vkfuse_plan.attributes import Fft
from vkfuse_plan.composites.transforms import fft
from vkfuse_plan.expressions.terms import Term, call, where
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Norm

_ADJOINT_NORMS: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _of_whole(grad: Node, name: str, axis: int, n: int, norm: Norm) -> Node:
    """For an operand that needed no padding."""
    if name == "irfft":  # all but the first and the middle frequency stand for two
        index = Term(graph.reshape(graph.positions(n // 2 + 1), (n // 2 + 1, *[1] * (len(grad.shape) - axis - 1))))
        spectrum = call("conj", Term(fft("rfft", grad, axis, n, _ADJOINT_NORMS[norm])))
        return where((index > 0) & (index + index < n), spectrum + spectrum, spectrum).node
    # The matrix of a complex transform is symmetric, so each is its own rule.
    found = fft("ifft" if name == "ifft" else "fft", grad, axis, n, norm)
    return graph.apply("real", found) if name == "rfft" else found


def transformed(grad: Node, step: Step[Fft]) -> list[Node | None]:
    attr = step.attr
    whole = _of_whole(grad, attr.name, attr.axis, attr.n, attr.norm)
    return [graph.view(whole, layout.strided(step.args[0].shape, layout.dense(whole.shape).strides))]
