import os
import re
from pathlib import Path

import pytest
from support.daemons import run_python

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(start_daemon, name):
    daemon = start_daemon()
    run_python(EXAMPLES[name], dict(os.environ))
    assert daemon.status()["plans_received"] > 0
