"""Comparisons with PyTorch, which is an optional dependency: they are collected only when this folder is named."""

from pathlib import Path

_HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    named = (Path(config.invocation_params.dir, arg.partition("::")[0]).resolve() for arg in config.args)
    return None if any(path.is_relative_to(_HERE.resolve()) for path in named) else True
