"""The GLSL sources. A `.comp` file is a kernel and a `.glsl` file a part of one; `$name` marks a hole to fill."""

from functools import cache
from importlib.resources import files
from string import Template


@cache
def _template(name: str) -> Template:
    return Template(files(__name__).joinpath(name).read_text(encoding="utf-8"))


def source(name: str, /, **holes: object) -> str:
    return _template(name).substitute(holes)
