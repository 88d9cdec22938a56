from pathlib import Path

import pytest
from support.daemons import with_plugins


@pytest.fixture
def start_fault(tmp_path):
    """The file that tells the fragile provider how to fail as it starts."""
    (tmp_path / "start").touch()
    return tmp_path / "start"


@pytest.fixture
def fragile_variables(tmp_path, start_fault):
    installed = with_plugins(tmp_path, Path(__file__).parent, fragile="fragile_provider")
    return installed | {"FRAGILE_START": str(start_fault), "VKFUSE_PROVIDER": "fragile"}


@pytest.fixture
def start_fragile(start_daemon, fragile_variables):
    return lambda **settings: start_daemon("fragile", further_variables=fragile_variables, **settings)
