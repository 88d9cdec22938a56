"""Who may watch for a message in place of sleeping. Waking on a core that has gone cold costs more than a small job."""

import os


class Spinning:
    def __init__(self) -> None:
        self._cores = len(os.sched_getaffinity(0))
        self.suits_daemon = self.suits_clients = False
        self.count(0)

    def count(self, clients: int) -> None:
        self.suits_daemon = clients + 2 <= self._cores
        # A spinning client halves the speed of whatever shares its physical core, and that must seldom be the daemon.
        self.suits_clients = self.suits_daemon and clients <= max(1, self._cores // 8)
