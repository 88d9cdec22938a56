"""One formula on resident arrays, checked and timed in vkfuse and in each peer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import vkfuse as vf
from benchmarks.cases import PEER_SLACK, Bench, Case, NotMeasured, Rival, Targets, on_provider
from benchmarks.data import Values
from benchmarks.hardware import Amounts
from benchmarks.oracles import Oracle
from benchmarks.peers import Peer


@dataclass(frozen=True)
class Way:
    """`formula` takes the peer's module and then the inputs."""

    name: str
    formula: Callable[..., Any]
    targets: Targets
    is_compiled: bool = False


class Inputs:
    """Host arrays, uploaded once for all the cases that use them."""

    def __init__(self, bench: Bench, *values: Values, theirs: Sequence[Values] | None = None, plans: int = 1) -> None:
        """`theirs` are the same numbers for the peers, where those hold them in another form.

        An evaluation runs so many `plans`.
        """
        self._bench, self._plans = bench, plans
        self._ours = [vf.asarray(each) for each in values]
        self._theirs = functools.cache(lambda peer: [peer.put(each) for each in theirs or values])

    def _time_ours(self, formula: Callable[..., vf.Array], oracle: Oracle) -> float:
        evaluations = 0

        def evaluate() -> None:
            nonlocal evaluations
            evaluations += 1
            vf.eval(formula(*self._ours))

        with on_provider():
            oracle.check(formula(*self._ours).numpy())
            before = vf.stats()["plans_run"]
            seconds = self._bench.timer.seconds(evaluate, vf.sync)
            if (ran := vf.stats()["plans_run"] - before) != evaluations * self._plans:
                raise NotMeasured(f"the daemon ran {ran} plans for {evaluations} evaluations")
            # A group that fails is raised only by a read, and would have been timed as a fast one.
            oracle.check(formula(*self._ours).numpy())
        return seconds

    def time_peer(self, peer: Peer, way: Way, oracle: Oracle) -> float:
        module, formula, arrays = peer.module, way.formula, self._theirs(peer)

        def work(*inputs: Any) -> Any:
            return formula(module, *inputs)

        function = peer.compile(work) if way.is_compiled else work
        oracle.check(peer.get(function(*arrays)), slack=PEER_SLACK)
        return self._bench.timer.seconds(lambda: function(*arrays), peer.wait)

    def case(
        self,
        name: str,
        ours: Callable[..., vf.Array],
        ways: Mapping[str, Way],
        oracle: Oracle,
        demands: Amounts,
    ) -> Case:
        """The rate that is shown is that of the arithmetic, if `demands` counts any."""
        flop = demands.get("float32") or demands.get("float16")
        work = (flop, "FLOP/s") if flop else (demands["memory"], "B/s")
        chosen = [(peer, ways[peer.name]) for peer in self._bench.peers if peer.name in ways]
        rivals = [
            Rival(way.name, functools.partial(self.time_peer, peer, way, oracle), way.targets) for peer, way in chosen
        ]
        return Case(name, functools.partial(self._time_ours, ours, oracle), rivals, work=work, demands=demands)


def label(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
