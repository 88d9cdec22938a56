"""The processes of an NPBench program: one for its inputs and NumPy's answers, which forks one for each library."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import vkfuse as vf
from benchmarks.cases import NotMeasured, on_provider
from benchmarks.oracles import WrongAnswer
from benchmarks.science.npbench_checkout import Program

# NumPy gets this many times the limit to give the answers.
_NUMPY_PATIENCE = 10
# For what is not timed: making inputs, importing a library, copying and checking.
_UNTIMED_S = 600
_MODULES = {"vkfuse": "vkfuse.numpy", "cupy": "cupy", "numpy": "numpy"}


class Timing(NamedTuple):
    first_s: float
    warm_s: float
    is_checked: bool


class _Library:
    def __init__(self, name: str, program: Program) -> None:
        self._name, self._program = name, program
        self._module = importlib.import_module(_MODULES[name])
        self._function = program.function(name)
        # CuPy makes its context ahead. vkfuse connects in its turn, since clients spin only while they are few.
        if name == "cupy":
            self.get(self._module.array([0.0]))

    def get(self, value: Any) -> Any:
        return self._module.asnumpy(value) if self._name == "cupy" else np.asarray(value)

    def _complete(self, values: Mapping[str, Any]) -> None:
        if self._name == "cupy":
            self._module.cuda.get_current_stream().synchronize()
        elif self._name == "vkfuse":
            vf.eval(*[each for each in values.values() if isinstance(each, vf.Array)])
            vf.sync()

    def put(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {**inputs, **{name: self._module.array(inputs[name]) for name in self._program.info["array_args"]}}
        self._complete(arguments)
        return arguments

    def call(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What the program returns, and its arrays, since it may have written to any of them. All are complete."""
        result = self._function(*arguments.values())
        results = () if result is None else result if isinstance(result, tuple | list) else (result,)
        outputs = {f"result {number}": each for number, each in enumerate(results)}
        outputs |= {name: arguments[name] for name in self._program.info["array_args"]}
        self._complete(outputs)
        return outputs


def _give_up(*_: object) -> None:
    raise TimeoutError


def _numpys_answers(program: Program, inputs: Mapping[str, Any], limit_s: float) -> dict[str, Any] | None:
    """Its results, and the arrays that it changed or should have. None if that takes too long."""
    numpy = _Library("numpy", program)
    arguments = numpy.put(inputs)
    signal.signal(signal.SIGALRM, _give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, limit_s)
        try:
            outputs = numpy.call(arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except TimeoutError:
        return None
    unlisted = inputs.keys() - set(program.info.get("output_args", ()))
    unchecked = {
        name
        for name in unlisted & outputs.keys()
        if program.is_sensitive or np.array_equal(outputs[name], inputs[name])
    }
    return {name: np.asarray(x) for name, x in outputs.items() if name not in unchecked}


@contextlib.contextmanager
def _telling_failure(*links: Connection) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the parent raises it
        failure = error if isinstance(error, WrongAnswer) else NotMeasured(f"{type(error).__name__}: {error}")
        for link in links:
            with contextlib.suppress(OSError):
                link.send(failure)


def _serve(link: Connection, name: str, program: Program, inputs: Mapping[str, Any], answers: Any) -> None:
    """For each request, one call: it says when the clock starts, what that read, and that the answers were right."""
    library = _Library(name, program)
    watch: Callable[[], Any] = on_provider if name == "vkfuse" else contextlib.nullcontext
    link.send((os.getpid(), answers is not None))
    while True:
        is_checked, arguments = link.recv(), library.put(inputs)
        with watch():
            link.send(None)
            start = time.perf_counter()
            outputs = library.call(arguments)
            link.send(time.perf_counter() - start)
        for label, expected in answers.items() if is_checked and answers else ():
            if (found := library.get(outputs[label])).dtype != expected.dtype and name == "vkfuse":
                raise WrongAnswer(f"{label} is {found.dtype}, where NumPy's is {expected.dtype}")
            program.check(label, found, expected)
        del arguments, outputs
        link.send(None)


def _prepare(program: Program, links: Mapping[str, Connection], limit_s: float) -> None:
    os.setpgid(0, 0)
    with _telling_failure(*links.values()):
        inputs = program.inputs()
        answers = _numpys_answers(program, inputs, _NUMPY_PATIENCE * limit_s)
        for name, link in links.items():
            if os.fork() == 0:
                try:
                    for other in set(links.values()) - {link}:
                        other.close()
                    with _telling_failure(link):
                        _serve(link, name, program, inputs, answers)
                finally:
                    os._exit(0)
            link.close()
        for _ in links:
            os.wait()


class Prepared:
    """It starts on the inputs at once. `close` ends all its processes."""

    def __init__(self, program: Program, libraries: Sequence[str], limit_s: float) -> None:
        context, self._limit_s = multiprocessing.get_context("spawn"), limit_s
        pipes = {name: context.Pipe() for name in libraries}
        self._links = {name: ours for name, (ours, _) in pipes.items()}
        theirs = {name: end for name, (_, end) in pipes.items()}
        self._process = context.Process(target=_prepare, args=(program, theirs, limit_s))
        self._process.start()
        for end in theirs.values():
            end.close()

    def _hear(self, library: str, within_s: float = _UNTIMED_S) -> Any:
        if not self._links[library].poll(within_s):
            raise TimeoutError
        try:
            said = self._links[library].recv()
        except (EOFError, ConnectionError):
            raise NotMeasured("its process has died") from None
        if isinstance(said, Exception):
            raise said
        return said

    def _call(self, library: str, *, is_checked: bool) -> float:
        self._links[library].send(is_checked)
        self._hear(library)
        seconds: float = self._hear(library, self._limit_s)
        self._hear(library)
        return seconds

    def time(self, library: str, rounds: int) -> Timing | None:
        """None if a call passes the limit. The first two are checked. Later ones stop once they have taken as long."""
        try:
            pid, is_checked = self._hear(library, _UNTIMED_S + _NUMPY_PATIENCE * self._limit_s)
        except TimeoutError:
            raise NotMeasured("its inputs were never ready") from None
        try:
            first_s, warm = self._call(library, is_checked=True), list[float]()
            while len(warm) < rounds and sum(warm) < self._limit_s / 2:
                warm.append(self._call(library, is_checked=not warm))
        except TimeoutError:
            os.kill(pid, signal.SIGKILL)
            return None
        finally:
            self._links[library].close()
        return Timing(first_s, statistics.median(warm), is_checked)

    def close(self) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):  # it has no group yet, or none any more
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        for link in self._links.values():
            link.close()
