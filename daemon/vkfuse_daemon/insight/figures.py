"""What the daemon tells about itself. A user sees the totals, and of clients and spans only their own."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.counters import Counters

# Every daemon tells these, whether or not its providers count them.
_PROVIDER_GAUGES = ("device_bytes", "host_bytes", "pooled_bytes", "kept_bytes", "groups_to_profile")
PROVIDER_COUNTERS = (
    "kernels_compiled", "kernels_loaded", "groups_profiled", "pipelines_built", "submissions", "recordings_made",
    "slabs_made", "zero_copy_bytes", "device_busy_us", "device_upload_us", "device_compute_us", "device_download_us",
    "device_compile_us", "preparations_kept", "preparations_skipped", "groups_improved", "device_tuning_us",
)  # fmt: skip


class Figures:
    def __init__(
        self,
        providers: Providers,
        clients: Mapping[bytes, Client],
        counters: Counters,
        holdings: Callable[[], Mapping[str, int]],
    ) -> None:
        self._providers = providers
        self._clients = clients
        self._counters = counters
        self._holdings = holdings
        self._started_at = time.monotonic()
        # Of the clients that have gone.
        self._active_s = self._queued_s = 0.0

    def retire(self, client: Client) -> None:
        self._active_s += client.ended.active_s
        self._queued_s += client.ended.queued_s

    def stats(self) -> dict[str, Any]:
        main, counted = self._providers.main, Counter(dict.fromkeys(_PROVIDER_GAUGES + PROVIDER_COUNTERS, 0))
        for provider in self._providers.all:
            counted.update(provider.counters())
        return {
            "pid": os.getpid(),
            "provider": main.name,
            "device": main.device,
            "features": list(main.features),
            "advice": list(main.advice()),
            "reason": self._providers.reason,
            "clients": len(self._clients),
            **self._holdings(),
            **self._counters.figures(),
            **counted,
        }

    def report(self, asker: Client, *, wants_spans: bool) -> dict[str, Any]:
        stats, timeline, clients = self.stats(), self._counters.timeline, self._clients.values()
        times = [client.times() for client in clients]
        active_s = self._active_s + sum(each.active_s for each in times)
        seconds = {
            "queue": self._queued_s + sum(each.queued_s for each in times),
            **{stage: spent + stats.get(f"device_{stage}_us", 0) / 1e6 for stage, spent in timeline.seconds.items()},
            "overhead": max(0.0, active_s - sum(timeline.seconds.values())),
        }
        now = time.monotonic()
        rows = [
            {
                "number": client.number,
                "pid": client.link.pid,
                "arrays": len(client.account.arrays),
                "resident_bytes": client.account.nbytes,
                "queued": max(len(client.requests), client.open_count - 1),
                "plans_run": client.plans_run,
                "uploaded_bytes": client.uploaded_nbytes,
                "downloaded_bytes": client.downloaded_nbytes,
                "active_s": client.times(now).active_s,
            }
            for client in clients
            if asker.uid in (client.uid, 0, os.geteuid())
        ]
        answer = {"uptime_s": now - self._started_at, "stats": stats, "seconds": seconds, "clients": rows}
        if wants_spans:
            answer["spans"] = timeline.spans(asker.uid)
            answer["device_spans"] = list(self._providers.main.timings())
        return answer
