"""What the daemon counts."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counters:
    # Between clients and the daemon.
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    # Between providers.
    migrated_bytes: int = 0
    plans_received: int = 0
    plans_run: int = 0
    groups_run: Counter[str] = field(default_factory=Counter)
    # Groups that fell to the CPU, by reason.
    fallbacks: Counter[str] = field(default_factory=Counter)
