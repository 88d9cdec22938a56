"""Fails if a test was skipped in every run that had it. The arguments are the runs' JUnit reports."""

import re
import sys
from xml.etree import ElementTree

# lavapipe's VK_NV_cooperative_matrix2 has no matrices that span a workgroup, so these take an NVIDIA card.
ONLY_HARDWARE_RUNS = re.compile(r"tests\.values\.test_(tensor_cores|attention_kernels)\.\w+\[tensor2\]")


def never_run(reports: list[str]) -> dict[str, str]:
    """Each with the reason that it gave."""
    skipped, ran = {}, set()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            name = f"{case.get('classname')}.{case.get('name')}"
            if (skip := case.find("skipped")) is None:
                ran.add(name)
            else:
                skipped[name] = skip.get("message", "")
    return {name: reason for name, reason in skipped.items() if name not in ran}


if __name__ == "__main__":
    missed = never_run(sys.argv[1:])
    for name, reason in missed.items():
        print(f"{'left to hardware' if ONLY_HARDWARE_RUNS.fullmatch(name) else 'FAILED, never run'}: {name}: {reason}")
    sys.exit(not all(map(ONLY_HARDWARE_RUNS.fullmatch, missed)))
