"""What reaches other processes: arrays by name, by ticket or by value, and records of work that is done."""

import time

# A source file that has changed since may not be the code that this process runs.
IMPORTED_AT_NS = time.time_ns()
