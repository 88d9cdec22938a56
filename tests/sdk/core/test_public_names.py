"""The package and `Array` show their own names, and not those of the modules that they are put together from."""

import pickle

import pytest

import vkfuse as vf


def test_the_package_shows_only_what_it_exports():
    extras = {"dask", "numpy", "onnx"}  # subpackages that are there once something has imported them
    assert {name for name in vars(vf) if not name.startswith("_")} - extras <= set(vf.__all__)


@pytest.mark.parametrize("name", ["astype", "conjugate", "item", "sum", "__getitem__", "__array_function__"])
def test_a_method_can_be_sent_to_a_pool(name):
    method = getattr(vf.Array, name)
    assert pickle.loads(pickle.dumps(method)) is method


def test_a_wrong_call_names_the_class():
    with pytest.raises(TypeError, match=r"^Array\.astype\(\) missing"):
        vf.zeros(0).astype()
