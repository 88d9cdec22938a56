import re
import subprocess
import sys

import pytest
from support.daemons import PATIENCE_S, ROOT


@pytest.mark.providers("cpu")
def test_the_example_reads_97_percent_of_held_out_digits(provider):
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "digits.py"], text=True, timeout=PATIENCE_S)
    right, count = map(int, re.search(rf"(\d+) of (\d+) held-out .* on {provider}", output).groups())
    assert count == 449
    assert right >= 0.97 * count
