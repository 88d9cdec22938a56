"""The GLSL sources. A `.comp` file is a kernel and a `.glsl` file a part of one; `$name` marks a hole to fill."""

from importlib.resources import files
from string import Template

# All at once: an upgrade may replace the files under a running daemon.
_TEMPLATES = {
    each.name: Template(each.read_text(encoding="utf-8"))
    for each in files(__name__).iterdir()
    if each.name.endswith((".comp", ".glsl"))
}


def source(name: str, /, **holes: object) -> str:
    return _TEMPLATES[name].substitute(holes)
