"""NPBench's NumPy programs with only their import changed, beside CuPy or else NumPy."""

import contextlib
import functools
import importlib.util
import os
import statistics
from collections.abc import Callable, Generator, Iterator, Sequence

from benchmarks.cases import Bench, Case, NotMeasured, Rival, Skipped, once
from benchmarks.oracles import WrongAnswer
from benchmarks.science.npbench_checkout import Program
from benchmarks.science.npbench_processes import Prepared, Timing

# Each program that is being prepared holds its inputs twice, and takes a core.
_MAX_AHEAD = 4
_CORES_EACH = 4


def _in_turn(
    programs: Sequence[Program], start: Callable[[Program], Prepared]
) -> Generator[tuple[Program, Prepared], None, None]:
    """The inputs of later programs are made while one is timed, if there are cores to spare."""
    ahead, started = min(_MAX_AHEAD, len(os.sched_getaffinity(0)) // _CORES_EACH), list[Prepared]()
    try:
        for number, program in enumerate(programs):
            started += map(start, programs[number + len(started) : number + ahead + 1])
            yield program, started[0]
            started.pop(0).close()
    finally:
        for each in started:
            each.close()


def _peers_timing(prepared: Prepared, program: Program, peer: str, rounds: int) -> Timing | None:
    try:
        if (timing := prepared.time(peer, rounds)) is None:
            print(f"npbench, {program.name}: {peer} did not finish", flush=True)
    except (NotMeasured, WrongAnswer) as error:
        print(f"npbench, {program.name}: {peer} failed: {error}", flush=True)
        return None
    return timing


def _cases(name: str, ours: Timing, peer: str, theirs: Timing | None) -> Iterator[Case]:
    name += "" if ours.is_checked else " (unchecked, as NumPy did not finish)"
    for label, field in ((name, "warm_s"), (f"{name}, first call", "first_s")):
        rivals = [] if theirs is None else [Rival(peer, functools.partial(getattr, theirs, field))]
        yield Case(label, functools.partial(getattr, ours, field), rivals)


def npbench(bench: Bench) -> Iterator[Case]:
    if not bench.programs:
        raise Skipped("it needs a checkout of github.com/spcl/npbench: give its folder with --npbench")
    peer = "cupy" if importlib.util.find_spec("cupy") else "numpy"
    libraries, limit_s, rounds = ["vkfuse", *[peer][: len(bench.peers)]], bench.limit_s, bench.timer.rounds
    finished, ratios = dict.fromkeys(libraries, 0), list[float]()
    with contextlib.closing(_in_turn(bench.programs, lambda each: Prepared(each, libraries, limit_s))) as turns:
        for program, prepared in turns:
            theirs = _peers_timing(prepared, program, peer, rounds) if peer in libraries else None
            if theirs is not None:
                finished[peer] += 1
            try:
                ours = (outcome := once(functools.partial(prepared.time, "vkfuse", rounds)))()
            except (NotMeasured, WrongAnswer):
                yield Case(program.name, outcome, [])  # type: ignore[arg-type]  # it raises again
                continue
            if ours is None:
                print(f"npbench, {program.name}: vkfuse did not finish", flush=True)
                continue
            finished["vkfuse"] += 1
            ratios += [theirs.warm_s / ours.warm_s] if theirs else []
            yield from _cases(program.name, ours, peer, theirs)
    among = f"of {len(bench.programs)} at preset {bench.programs[0].preset} in {limit_s:g} s each"
    for library, count in finished.items():
        yield Case(f"programs that {library} finished, {among}", functools.partial(float, count), [], unit="")
    if ratios:
        label = f"speed over {peer}'s, geometric mean of the {len(ratios)} that both finished"
        yield Case(label, functools.partial(statistics.geometric_mean, ratios), [], unit="x")
