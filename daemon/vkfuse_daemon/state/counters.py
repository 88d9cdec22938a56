"""What the daemon counts."""

from collections import Counter
from dataclasses import dataclass, field

from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.timeline import Timeline


@dataclass
class Counters:
    # Between clients and the daemon.
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    # Between providers.
    migrated_bytes: int = 0
    # Taken off the device to make room.
    spilled_bytes: int = 0
    requests: int = 0
    plans_received: int = 0
    # Of those, the ones that no client had sent lately.
    plans_placed: int = 0
    # And those that a client made for a graph that it had planned before, with other offsets or sizes.
    plans_for_new_sizes: int = 0
    # Runs that brought a plan offsets or sizes which it had not been checked with lately.
    sizes_checked: int = 0
    plans_run: int = 0
    # Of those, the ones that were handed to the provider in one call.
    plans_replayed: int = 0
    fusion_saved_bytes: int = 0
    groups_run: Counter[str] = field(default_factory=Counter)
    # Groups that fell to the CPU, by reason.
    fallbacks: Counter[str] = field(default_factory=Counter)
    # Bytes that one group of a plan stored for another, by reason.
    fusion_breaks: Counter[str] = field(default_factory=Counter)
    # Groups that wrote over an input, and the bytes that writes had to copy instead, by reason.
    writes_in_place: int = 0
    write_copies: Counter[str] = field(default_factory=Counter)
    timeline: Timeline = field(default_factory=Timeline)

    def count_run(self, client: Client, valid: ValidPlan) -> None:
        valid.run_count += 1
        client.plans_run += 1
        self.plans_run += 1
        self.fusion_saved_bytes += valid.saved_nbytes
        for reason, nbytes in valid.breaks:
            self.fusion_breaks[reason] += nbytes

    def figures(self) -> dict[str, int | dict[str, int]]:
        counted = {name: value for name, value in vars(self).items() if value is not self.timeline}
        return {name: dict(value) if isinstance(value, dict) else value for name, value in counted.items()}
