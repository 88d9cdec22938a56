"""The GLSL sources: a folder for each family in `kernels`, and in `lib` what several families include.

A `.comp` file is a kernel and a `.glsl` file a part of one; `$name` marks a hole to fill. No two files share a name.
"""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from string import Template


def _sources(folder: Traversable) -> Iterator[Traversable]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _sources(each)
        elif each.name.endswith((".comp", ".glsl")):
            yield each


# All at once: an upgrade may replace the files under a running daemon.
_TEMPLATES = {each.name: Template(each.read_text(encoding="utf-8")) for each in _sources(files(__name__))}


def source(name: str, /, **holes: object) -> str:
    return _TEMPLATES[name].substitute(holes)
