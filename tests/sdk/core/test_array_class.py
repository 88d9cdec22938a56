"""`Array` declares the methods that the modules above it add."""

import ast
import inspect
import pydoc

from support.daemons import run_python

import vkfuse as vf


def _declared():
    (block,) = [each for each in ast.parse(inspect.getsource(vf.Array)).body[0].body if isinstance(each, ast.If)]
    nodes = [each for statement in block.body for each in ast.walk(statement)]
    names = {each.name for each in nodes if isinstance(each, ast.FunctionDef)}
    names |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return names - {"_unary", "_binary", "_method"}


def test_type_checkers_see_the_methods_that_an_array_has():
    functions = {name: getattr(member, "fget", member) for name, member in vars(vf.Array).items()}
    homes = {name: each.__module__ for name, each in functions.items() if inspect.isfunction(each)}
    added = {name for name, home in homes.items() if not issubclass(vf.Array, _classes_of(home))}
    assert added == _declared() | {"__reduce__"}


def _classes_of(module):
    return tuple(each for each in vf.Array.__mro__ if each.__module__ == module)


def test_help_lists_them():
    text = pydoc.render_doc(vf.Array, renderer=pydoc.plaintext)
    assert all(each in text for each in ("__add__(self", "astype(self, dtype", "`numpy.sum` of this array."))


# In a process of its own, since vkfuse.dask pickles arrays in another way.
PICKLES = """
import pickle, pickletools, vkfuse as vf
raw = pickle.dumps([vf.arange(3), vf.arange(3).sum(), vf.zeros(())])
print([text for _, text, _ in pickletools.genops(raw) if "vkfuse" in str(text)], *pickle.loads(raw))
"""


def test_a_pickle_names_no_private_module(start_daemon):
    assert run_python(PICKLES, start_daemon().environment) == "['vkfuse'] [0 1 2] 3 0.0"
