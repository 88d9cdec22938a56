"""Coverage-guided fuzzing of the decoders, the validator and the CPU's run of what they let through.

    uv run --group fuzz tests/fuzz/fuzz.py CORPUS_FOLDER -max_total_time=300

Further arguments are libFuzzer's. To replay a finding, give its file in place of the folder.
"""

import contextlib
import random
import sys
from pathlib import Path

import atheris
import msgpack

sys.path.insert(0, str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["vkfuse_plan", "vkfuse_providers"]):
    from support import hostile, mutations


def mutate(raw, max_nbytes, seed):
    """Mostly changes the tree, since few changes of bytes leave msgpack whole."""
    rng = random.Random(seed)
    if rng.random() < 0.8:
        with contextlib.suppress(ValueError, TypeError, IndexError, KeyError, RecursionError):
            return msgpack.packb(mutations.mutated(msgpack.unpackb(raw), rng))[:max_nbytes]
    return atheris.Mutate(raw, max_nbytes)


def try_bytes(raw):
    hostile.check(raw)


if __name__ == "__main__":
    if not (corpus := Path(sys.argv[1])).is_file():
        corpus.mkdir(exist_ok=True)
        for number, tree in enumerate([*mutations.valid_plans(), *mutations.MESSAGES]):
            (corpus / f"seed-{number}").write_bytes(msgpack.packb(tree))
    atheris.Setup(sys.argv, try_bytes, custom_mutator=mutate)
    atheris.Fuzz()
