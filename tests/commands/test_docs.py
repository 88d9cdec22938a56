import os
import re
from pathlib import Path

import pytest
from support.daemons import run_python, vkfuse, with_plugins

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
PLUGIN = EXAMPLES.pop("providers.md-0")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(start_daemon, name):
    daemon = start_daemon()
    run_python(EXAMPLES[name], dict(os.environ))
    assert daemon.status()["plans_received"] > 0


def test_the_plugin_passes_the_kit_and_serves_its_client(start_daemon, tmp_path):
    (tmp_path / "scaling.py").write_text(PLUGIN)
    installed = with_plugins(tmp_path, tmp_path, scaling="scaling")
    checked = vkfuse("providers", "test", "scaling", "--on", "cpu", **installed)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    start_daemon(further_variables=installed)
    assert run_python(EXAMPLES["providers.md-1"], dict(os.environ)).strip() == "[2. 2. 2.]"
