"""The GLSL sources: a folder for each family in `kernels`, and in `lib` what several families include.

A `.comp` file is a kernel and a `.glsl` file a part of one; `$name` marks a hole to fill. No two files share a name.
"""

import functools
import re
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable


def _sources(folder: Traversable) -> Iterator[Traversable]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _sources(each)
        elif each.name.endswith((".comp", ".glsl")):
            yield each


# All at once: an upgrade may replace the files under a running daemon.
_TEXTS = {each.name: each.read_text(encoding="utf-8") for each in _sources(files(__name__))}


@functools.cache
def _pieces(name: str) -> tuple[str, ...]:
    """Text and holes' names in turn."""
    return tuple(re.split(r"\$(\w+|\{\w+\})", _TEXTS[name]))


def source(name: str, /, **holes: object) -> str:
    pieces = list(_pieces(name))
    pieces[1::2] = [str(holes[hole.strip("{}")]) for hole in pieces[1::2]]
    return "".join(pieces)
