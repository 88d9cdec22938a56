"""A dataclass that only passes through `grad` or `jit` may be part of any structure."""

from dataclasses import dataclass, field

import pytest

import vkfuse as vf

pytestmark = pytest.mark.providers("cpu")


@dataclass(eq=False)
class Vertex:
    neighbours: list
    weight: float = 2.0


@dataclass(frozen=True)
class Config:
    start: Vertex
    scale: object = 3.0
    others: list = field(default_factory=list, compare=False)


def chain():
    vertex = Vertex([])
    for _ in range(1000):
        vertex = Vertex([vertex])
    return vertex


def clique():
    vertices = [Vertex([]) for _ in range(30)]
    for each in vertices:
        each.neighbours += vertices
    return vertices[0]


@pytest.mark.parametrize("make", [chain, clique])
def test_grad_passes_one_in_and_out(provider, make):
    start = make()
    gradient, aux = vf.grad(lambda x, vertex: ((x * vertex.weight).sum(), vertex), has_aux=True)(vf.ones(2), start)
    assert gradient.tolist() == [2, 2] and aux is start


@pytest.mark.parametrize("make", [chain, clique])
def test_jit_takes_and_returns_one_in_a_frozen_dataclass(provider, make):
    start = make()
    jitted = vf.jit(lambda x, config: Config(start, x * config.scale))
    for _ in range(2):
        result = jitted(vf.ones(2), Config(start, others=[start]))
        assert result.scale.tolist() == [3, 3] and result.start is start
