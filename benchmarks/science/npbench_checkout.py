"""Reading programs from the user's own checkout of NPBench (github.com/spcl/npbench)."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.oracles import WrongAnswer

_NUMPY_IMPORT = re.compile(r"^(\s*(?:import|from) )numpy(?= as | import )", re.MULTILINE)
# NPBench's own, where a program gives none.
_TOLERANCES = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5}


@dataclass(frozen=True)
class Program:
    name: str
    folder: Path
    preset: str
    # Its entry in bench_info.
    info: dict[str, Any]

    def path(self, suffix: str) -> Path:
        stem = self.info["module_name"] + suffix
        return Path(self.folder, "npbench", "benchmarks", self.info["relative_path"], f"{stem}.py")

    def _function(self, suffix: str, name: str, numpy: str = "numpy") -> Callable[..., Any]:
        path, namespace = self.path(suffix), dict[str, Any](__name__=self.name)
        exec(compile(_NUMPY_IMPORT.sub(rf"\1{numpy}", path.read_text(encoding="utf-8")), path, "exec"), namespace)
        function: Callable[..., Any] = namespace[name]
        return function

    def function(self, library: str) -> Callable[..., Any]:
        """CuPy has versions of its own. vkfuse runs NumPy's, with only the import changed."""
        suffix = "_cupy" if library == "cupy" else "_numpy"
        return self._function(suffix, self.info["func_name"], "vkfuse.numpy" if library == "vkfuse" else "numpy")

    def inputs(self) -> dict[str, Any]:
        values = dict(self.info["parameters"][self.preset])
        if init := self.info.get("init"):
            made = self._function("", init["func_name"])(*[values[name] for name in init["input_args"]])
            values.update(zip(init["output_args"], made if len(init["output_args"]) > 1 else [made], strict=True))
        return {name: values[name] for name in self.info["input_args"]}

    @property
    def is_sensitive(self) -> bool:
        """Whether it has tolerances of its own. Those hold only for its results: a chaotic system's state has none."""
        return not _TOLERANCES.keys().isdisjoint(self.info)

    def check(self, name: str, found: Any, expected: Any) -> None:
        """By NPBench's rule: the elements are close, or else the whole is by its norm."""
        rtol, atol, norm_error = (self.info.get(key, usual) for key, usual in _TOLERANCES.items())
        if found.shape != expected.shape:
            raise WrongAnswer(f"{name} has shape {found.shape}, where NumPy's has {expected.shape}")
        if not np.allclose(expected, found, rtol, atol, equal_nan=True):
            with np.errstate(all="ignore"):
                error = np.linalg.norm(expected * 1.0 - found) / np.linalg.norm(expected * 1.0)
            if not error < norm_error:
                raise WrongAnswer(f"{name} has a relative error of {error:.2g}")


def programs(folder: Path, preset: str, names: Sequence[str] = ()) -> list[Program]:
    """Those named, or else all that have the preset. Raises ValueError if there is no such program."""
    paths = sorted(folder.glob("bench_info/*.json"))
    infos = {path.stem: json.loads(path.read_text(encoding="utf-8"))["benchmark"] for path in paths}
    if not infos:
        raise ValueError(f"{folder} is not a checkout of NPBench: it has no bench_info/*.json")
    if not (offered := [name for name, info in infos.items() if preset in info["parameters"]]):
        raise ValueError(f"no program in {folder} has the preset {preset!r}")
    if unknown := [name for name in names if name not in offered]:
        raise ValueError(f"unknown program {unknown[0]!r}: choose from {', '.join(offered)}")
    return [Program(name, folder, preset, infos[name]) for name in dict.fromkeys(names or offered)]
