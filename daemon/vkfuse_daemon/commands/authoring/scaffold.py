"""`vkfuse providers new`."""

import shlex
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path
from string import Template

from vkfuse_daemon.commands.authoring.names import slug
from vkfuse_plan.errors import Error
from vkfuse_providers.spec import API_VERSION

# Each template, and where it goes.
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "plugin.py": "src/$module/__init__.py",
    "provider.py": "src/$module/provider.py",
    "test_provider.py": "tests/test_provider.py",
}
_MAX_LENGTH = 64
# A package of one of these names would hide a part of vkfuse.
_OWN_PACKAGES = ("daemon", "plan", "providers", "settings", "shaders")


def new(typed: str, directory: Path | None) -> None:
    name = slug(typed)
    if not (0 < len(name) <= _MAX_LENGTH and name.isascii()):
        raise Error(f"{typed!r} cannot name a package: that takes 1 to {_MAX_LENGTH} of the letters a to z and digits")
    if name in ("auto", *_OWN_PACKAGES, *(slug(each.name) for each in entry_points(group="vkfuse"))):
        raise Error(f"the name {name} is taken by vkfuse or by a plugin that is installed: choose another")
    folder, title = directory or Path(f"vkfuse-{name}"), name.title().replace("-", "")
    holes = {
        "name": name,
        "module": f"vkfuse_{name.replace('-', '_')}",
        "provider": f"{title}Provider" if title[0].isalpha() else f"Provider{title}",
        "version": API_VERSION,
    }
    try:
        if folder.exists() and any(folder.iterdir()):
            raise Error(f"{folder} is not empty, and nothing is overwritten: choose another name or --directory")
        for source, target in _FILES.items():
            text = files(__package__).joinpath("template", f"{source}.in").read_text(encoding="utf-8")
            path = folder / Template(target).substitute(holes)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(Template(text).substitute(holes))
    except OSError as error:
        raise Error(f"{error.filename or folder} cannot be written: {error.strerror}") from None
    print(f"Wrote the provider {name} to {folder}. Next, in vkfuse's environment:\n")
    print(f"    pip install -e {shlex.quote(str(folder.absolute()))}\n    vkfuse providers test {name}")
