"""bfloat16 is stored under a name, although a .npy header cannot say what it is."""

import numpy as np

import vkfuse as vf


def test_it_comes_back_after_a_restart(start_daemon, tmp_path):
    daemon = start_daemon(state_dir=tmp_path / "state")
    values = np.arange(1 << 16, dtype=np.uint16).view(vf.bfloat16).reshape(256, 256)
    vf.publish("weights", values, persist=True)
    (path,) = tmp_path.glob("state/arrays-v1/*/*.npy")
    vf.publish("tree", {"w": values[128:131], "b": np.ones(3, np.float16)}, persist=True)
    daemon.kill()
    daemon.start()
    tree = vf.lookup("tree")
    for found, wanted in [(vf.lookup("weights"), values), (tree["w"], values[128:131])]:
        assert (found.dtype, found.shape, found.tobytes()) == (vf.bfloat16, wanted.shape, wanted.tobytes())
    assert tree["b"].dtype == np.float16
    assert np.load(path).view(vf.bfloat16).tobytes() == values.tobytes()
