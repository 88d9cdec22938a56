"""A group gets the same dispatches whatever was prepared before it, and most new sizes get theirs from formulas."""

import gc
import random
import weakref

import numpy as np
import pytest
from support import effort
from support.machines import MACHINES, made_up
from support.plans import lazy, plan_of
from support.quantised import shifted

import vkfuse as vf
from vkfuse_plan import overwriting, plan
from vkfuse_plan.expressions import indexed
from vkfuse_providers.gpu.kernels import groups
from vkfuse_providers.gpu.tasks import cookbook as cookbooks
from vkfuse_providers.gpu.tasks import skeletons
from vkfuse_providers.gpu.tasks.cookbook import Cookbook, new_recipe
from vkfuse_providers.spec import Declined
from vkfuse_providers.tuning import Choices
from vkfuse_providers.tuning.choices import FAMILIES


def written(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def added_at(*operands):
    return indexed.put(*(each.node for each in operands), "add")


def encoder(batch, n, width=384, dtype="float32"):
    x = lazy(batch, n, width, dtype=dtype)
    qkv, up, down = (lazy(a * width, b * width, dtype=dtype) for a, b in ((1, 3), (1, 4), (4, 1)))
    q, k, v = (x @ qkv).reshape(batch, n, 3, 12, width // 12).transpose(2, 0, 3, 1, 4)
    mixed = vf.nn.softmax(q @ k.mT / 4, -1) @ v
    x = vf.nn.layer_norm(x + mixed.transpose(0, 2, 1, 3).reshape(x.shape), width)
    return (x + vf.nn.gelu(x @ up) @ down).mean(1)


def causal(length, count, width, dtype):
    q, k, v = (lazy(2, heads, n, width, dtype=dtype) for heads, n in ((4, length), (2, count), (2, count)))
    return vf.nn.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def product(m, k, n, dtype):
    return lazy(m, k, dtype=dtype) @ lazy(k, n, dtype=dtype)


def four_bits(n, blocks):
    return shifted(vf, lazy(n, 16 * blocks, dtype="uint8"), lazy(n, blocks))


def two_rows(n, i, j):
    x = lazy(9, n, 8)
    return vf.nn.softmax(x[i] * x[j], -1), x[i] @ x[j].T


# Each takes two lengths and an offset below 9.
GRAPHS = {
    "elementwise": lambda m, n, i: (lazy(m + 9, n + 9)[i : i + m, 1 : n + 1] * lazy(n) + 1, vf.exp(lazy(n, m).T)),
    "narrow and wide": lambda m, n, i: (lazy(m, n + 9, dtype="int8")[::-1, i:] + 1, lazy(n, dtype="float64") * 2),
    "positions": lambda m, n, i: vf.tri(m, n, i) + lazy(m, n),
    "lookups": lambda m, n, i: (lazy(m, 3)[lazy(n, dtype="int32")], vf.searchsorted(lazy(m), lazy(n + i))),
    "reductions": lambda m, n, i: (lazy(m, n).sum(0), lazy(m, n + 9)[:, i:].argmax(1), lazy(m, 3, n).var((0, 2))),
    "rows": lambda m, n, i: (vf.nn.softmax(lazy(m, n), -1), vf.nn.log_softmax(lazy(m + 9, n)[i:], 0)),
    "rows that may be one": lambda m, n, i: two_rows(n, i, m % 3),
    "scans": lambda m, n, i: (vf.cumsum(lazy(m, n), axis=0), vf.cumsum(lazy(m * n + 9)[i:])),
    "transforms": lambda m, n, i: (vf.fft.rfft(lazy(m, n + 9)[:, i:], 90), abs(vf.fft.fft(lazy(97, m * n), axis=0))),
    "sorts": lambda m, n, i: (vf.sort(lazy(3, m * n)), vf.topk(lazy(m, n + 9, dtype="float64"), i + 1)[1]),
    "assignments": lambda m, n, i: written(lazy(m + 9, n), np.s_[i : i + m, ::-2], lazy(m, 1)),
    "scatters": lambda m, n, i: written(lazy(m, 5), lazy(n, dtype="int32"), 1),
    "scattered sums": lambda m, n, i: added_at(lazy(m), lazy(n, dtype="int32"), lazy(n)),
    "sparse scatters": lambda m, n, i: written(lazy(m << 16), lazy(n << i, dtype="int32"), 1),
    "concatenations": lambda m, n, i: vf.concat([lazy(m, n), lazy(m, i + 1)], axis=1),
    "thin products": lambda m, n, i: (lazy(9, n)[i] @ lazy(n, 9)[:, i], lazy(i + 1, n) @ lazy(n, m)),
    "products": lambda m, n, i: (lazy(m, n) @ lazy(n, 1000) + 1, lazy(i + 1, m, 2048) @ lazy(n, 2048).T),
    "quantised weights": lambda m, n, i: lazy(m, 32 * n) @ four_bits(i + 9, n).T,
    "long products": lambda m, n, i: lazy(99 * m + n, 40 + i).T @ lazy(99 * m + n, 64),
    "other products": lambda m, n, i: tuple(product(m, 8 * n, 1024 + i, x) for x in ("float16", "float64", "int32")),
    "aligned halves": lambda m, n, i: lazy(m + 9, 8 * n, dtype="float16")[i:] @ lazy(8 * n, 8 * m, dtype="float16"),
    "convolutions": lambda m, n, i: vf.nn.conv2d(lazy(2, 8, m + 2, n + 2), lazy(3 * i + 1, 8, 3, 3), stride=2),
    "covariances": lambda m, n, i: vf.cov(lazy(m * 16, n + 9)[i:]),
    "normalised images": lambda m, n, i: vf.image_normalize(lazy(m + 9, n, 3)[i:]),
    "power steps": lambda m, n, i: vf.power_step(lazy(m, n), lazy(n, i + 1)),
    "explained variances": lambda m, n, i: vf.explained_variance(lazy(n, i + 1), lazy(n, n)),
    "attention": lambda m, n, i: tuple(causal(m, 9 * n, 8 * i + 8, x) for x in ("float16", "float32")),
    "encoders": lambda m, n, i: encoder(1 + i // 4, n, 768),
}  # fmt: skip


def calls_of(graph):
    """Each group, and again with each input that it may write over."""
    made = plan_of(*(graph if isinstance(graph, tuple) else (graph,)))
    for call in made.calls:
        if not isinstance(call.group, plan.CheckGroup):
            yield call.group, ()
            yield from ((call.group, ((0, each),)) for each in overwriting.overwritable(call, made.slots)[:1])


def sizes(seed, count):
    """They stay near each other for a while, as a program's do, and take in the edges of tiles and vectors."""
    draw = random.Random(seed)
    for step in range(count):
        if step % 12 == 0:
            most, steady = draw.choice((9, 70, 70, 600, 5000)), draw.choice((None, None, 1, 64, 333))
        m, n = (draw.choice((draw.randint(1, most), draw.randint(most // 2, most), most // 8 * 4)) for _ in "mn")
        yield steady or m, n, draw.randrange(9)


def outcome(prepare, choices):
    try:
        dispatches, own, *rest, wiring = prepare(choices)
    except Declined as declined:
        return str(declined)
    picked = [pick(range(9999)) for _, pick in wiring.packers]
    return dispatches, rest, wiring._replace(packers=picked), str(own), str(choices), repr(choices.offered)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_group_gets_the_recipe_that_it_would_have_got_first(name, tmp_path):
    machines = [made_up(each, tmp_path) for each in MACHINES]
    books, draw = list(map(Cookbook, machines)), random.Random(name)
    forced = [{}, {}, {family: draw.choice(names) for family, names in FAMILIES.items()}]
    forced.append({"fusion": "staged", "product": "tensor2" if "halves" in name else "halves"})
    for step, numbers in enumerate(sizes(name, effort.pick(quick=36, thorough=600))):
        calls = list(calls_of(GRAPHS[name](*numbers)))
        for place, (machine, book) in enumerate(zip(machines, books, strict=True)):
            wanted = forced[(place + step // 18 * 3) % 4]
            for group, pairs in calls:
                fresh = outcome(lambda choices: new_recipe(machine, group, choices, pairs), Choices(wanted))  # noqa: B023
                assert outcome(lambda choices: book.recipe(group, choices, pairs), Choices(wanted)) == fresh  # noqa: B023
            book.end_plan()


@pytest.fixture
def made(monkeypatch):
    """The groups for which the kernels' code has run, on integers or on symbols."""
    found = []
    monkeypatch.setattr(cookbooks, "emit", lambda *args: (found.append(args[1]), groups.emit(*args)))
    return found


def prepare(book, graph):
    recipes = [book.recipe(group, Choices(), pairs) for group, pairs in calls_of(graph)]
    book.end_plan()
    return recipes


@pytest.mark.parametrize("machine", ["H100", "lavapipe"])
@pytest.mark.parametrize("name", GRAPHS)
def test_lengths_between_those_that_were_met_come_from_formulas(name, machine, made, tmp_path):
    book = Cookbook(made_up(machine, tmp_path))
    for n in (*range(330, 338), *range(342, 350)):
        prepare(book, GRAPHS[name](300, n, 5))
    made.clear()
    for n in range(338, 342):
        prepare(book, GRAPHS[name](300, n, 5))
    assert [group.kind for group in made] == []


def test_a_loop_over_offsets_has_a_few_classes(made, tmp_path):
    book = Cookbook(made_up("H100", tmp_path))
    for i in range(160):
        prepare(book, lazy(160, 160)[i, : i + 1] @ lazy(160, 160)[: i + 1, i])
    assert len(made) <= 12


def test_the_layers_of_one_plan_are_not_run_on_symbols(made, tmp_path):
    x = lazy(64, 10)
    for width in range(11, 19):
        x = x @ lazy(width - 1, width)
    prepare(Cookbook(made_up("H100", tmp_path)), x)
    assert [group.n for group in made] == list(range(11, 19))


@pytest.mark.parametrize(
    "use", [lambda n: n.conjugate(), lambda n: n * isinstance(n, int)], ids=["fails", "goes another way"]
)
def test_a_kernel_that_cannot_take_symbols_gets_integers(use, monkeypatch, tmp_path):
    def emit(program, group, outputs):
        program.new_slot(use(group.shape[0]))
        groups.emit(program, group, outputs)

    monkeypatch.setattr(cookbooks, "emit", emit)
    book = Cookbook(made_up("lavapipe", tmp_path))
    recipes = [prepare(book, lazy(n) + 1)[0] for n in (256, 512, 768, 1024)]
    assert [each.outline.scratch for each in recipes] == [(256,), (512,), (768,), (1024,)]


def test_options_that_compare_equal_are_different_skeletons():
    operand, output = plan.Operand((3,), plan.Load("float32", 0, 0, (1,))), plan.Output((3,), "float32")
    made = [plan.CompositeGroup("c", (operand,), (), (("o", value),), (output,)) for value in (1, 1.0, True, (1,))]
    assert len({skeletons.split(group)[0] for group in made}) == 4
    assert [skeletons.with_numbers(group, iter(skeletons.split(group)[1])) for group in made] == made


def test_a_cookbook_that_is_trimmed_lets_go_of_its_kernels(tmp_path):
    book = Cookbook(made_up("H100", tmp_path))
    kernels = [weakref.ref(prepare(book, lazy(n, 64) @ lazy(64, 64))[0].dispatches[0].kernel) for n in range(40, 50)]
    assert all(kernel() for kernel in kernels)
    book.trim(0)
    gc.collect()
    assert not any(kernel() for kernel in kernels)
