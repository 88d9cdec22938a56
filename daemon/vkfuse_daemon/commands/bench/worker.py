"""What each worker process does."""

import random
from collections.abc import Sequence
from pathlib import Path

from vkfuse.onnx import InferenceSession
from vkfuse_daemon.commands.bench.crowd import Job
from vkfuse_daemon.commands.bench.feeds import Feed


def prepare(model: Path, feeds: Sequence[Feed], seed: int) -> Job:
    session, draws = InferenceSession(model), random.Random(seed)
    for feed in feeds:
        session.run(None, feed)

    def run() -> None:
        session.run(None, draws.choice(feeds))

    return Job(run)
