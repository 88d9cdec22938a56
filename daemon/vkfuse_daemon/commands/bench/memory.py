"""A process's host memory."""

from pathlib import Path


def resident_nbytes(pid: int, kind: str = "VmRSS") -> int:
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return 1024 * int(status.partition(f"\n{kind}:")[2].split()[0])
