"""From a path as it was typed to the one that was meant.

A config file, an env file and a list of arguments pass through no shell, so quotes, `~` and `$HOME` arrive as text.
"""

import os
import re
from pathlib import Path

from vkfuse_settings import values

# In `my $5 folder`, the sign is part of a name.
_VARIABLE = re.compile(r"(?<!\s)\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*)(?![\w\s]))", re.ASCII)
_NOT_FOLDERS = (*values.NOTHING, *values.SWITCHES, "default")
_MISTAKES = {
    r"^~": "expected a path, but no user has that name",
    f"^[{values.QUOTES}]|^[^{values.QUOTES}]*[{values.QUOTES}]$": "expected a path, with quotes at both ends or none",
    f"/[{values.QUOTES}][^/]*[{values.QUOTES}](/|$)": "expected a path, with quotes round all of it and not a part",
    r"(^|[/_.-])(\$\(|\$\{\w*([^\w}]|$)|`)": "expected a path, in which only ~, $NAME and ${NAME} are filled in",
    # From `BASE=/data` and `VKFUSE_STATE_DIR=$BASE/arrays` in a script with Windows' line ends.
    r"\r": "expected a path, with no carriage return in it: save the file that sets it with Unix line ends",
    r"\s#\s": "expected a path: put a comment on a line of its own",
}


def _value_of(found: re.Match[str]) -> str:
    name = found[1] or found[2]
    # Shells know UID, and do not export it.
    if value := os.environ.get(name, str(os.getuid()) if name == "UID" else "").removesuffix("\r"):
        return value
    if found[2] and found.string[: found.start()][-1:].isalnum():  # as in `a$b`
        return found[0]
    raise ValueError(f"expected a path, but the variable {name} is not set")


def _exists_as_written(text: str, folder: Path) -> bool:
    """Whether there is such a path, or at least the part of it up to its last odd character."""
    with_signs = re.match(f".*[$#`\r{values.QUOTES}][^/]*", text, re.DOTALL) if text == values.bare(text) else None
    return os.path.exists(folder / os.path.expanduser(with_signs[0] if with_signs else text))


def _meant(typed: str) -> str:
    if (text := values.bare(typed)).lower() in _NOT_FOLDERS:
        raise ValueError(f"expected a path: leave it unset for the default, or write ./{text} for one of that name")
    text = os.path.expanduser(text)
    for pattern, cause in _MISTAKES.items():
        if re.search(pattern, text):
            raise ValueError(cause)
    return _VARIABLE.sub(_value_of, text)


def path(given: object, folder: Path) -> Path:
    """An absolute path. A relative one starts from `folder`. One that exists is taken as written, however odd."""
    if not isinstance(given, str | Path) or "\0" in (text := str(given)):
        raise ValueError("expected a path")
    whole = folder / (os.path.expanduser(text) if _exists_as_written(text, folder) else _meant(text))
    try:
        # The folder before a `..` may be removed long before the one that is meant.
        return Path(os.path.realpath(whole)) if ".." in whole.parts else whole.absolute()
    except FileNotFoundError:
        raise ValueError("expected an absolute path, since the working directory has been removed") from None


def optional_path(given: object, folder: Path) -> Path | None:
    return None if values.bare(str(given)).lower() in (*values.NOTHING, "0") else path(given, folder)
