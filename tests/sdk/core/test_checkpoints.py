import pickle
from pathlib import Path

import vkfuse as vf


def test_a_pickle_of_the_first_release_loads(provider):
    """It names `asarray` and `scalar` by their private modules, which is why those keep their places."""
    state = pickle.loads(Path(__file__).with_name("checkpoint.pickle").read_bytes())
    assert (state["w"].tolist(), state["w"].dtype, state["loss"].item()) == ([1.5, 2.5], vf.float32, 4)
    assert state["rng"].integers(0, 100, 3).tolist() == vf.random.default_rng(3).integers(0, 100, 3).tolist()
