"""The timers. Contenders take turns, and each keeps the median of its rounds unless noted."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

OURS = "qwen3-kernels"
ROUNDS = 7

# A contender takes the index of the input set to use.
Contenders = Mapping[str, Callable[[int], object]]


@dataclass
class Point:
    """One measurement: microseconds a call for each contender, and figures that go with them."""

    table: str
    case: dict[str, str | int]
    times: dict[str, float]
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def peers(self) -> list[float]:
        return [value for name, value in self.times.items() if not name.startswith(OURS)]

    @property
    def speedup(self) -> float:
        """Over the fastest peer."""
        return min(self.peers) / self.times[OURS]


def count_sets(set_bytes: int) -> int:
    """How many input sets to rotate through, so that they come from memory and not from L2."""
    return max(2, min(128, -(-(256 << 20) // set_bytes)))


def _medians(rounds: Mapping[str, Callable[[], float]], count: int = ROUNDS) -> dict[str, float]:
    results = [{name: measure() for name, measure in rounds.items()} for _ in range(count)]
    return {name: statistics.median(result[name] for result in results) for name in rounds}


def time_on_gpu(contenders: Contenders, sets: int, least_calls: int = 32) -> dict[str, float]:
    """Device time, from a CUDA graph of a run of calls."""
    calls = -(-least_calls // sets) * sets

    def capture(contender: Callable[[int], object]) -> Callable[[], float]:
        contender(0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in range(calls):
                contender(call % sets)

        def measure() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed replay is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3 / calls

        return measure

    return _medians({name: capture(contender) for name, contender in contenders.items()})


def time_on_cpu(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The least of at least three rounds, since other programs on the cores only ever add time.

    One thread is timed by its CPU time, which leaves out the turns that they get.
    """
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in calls}
    rounds, enough = 0, clock() + 0.2
    while rounds < 3 or clock() < enough:
        rounds += 1
        for name, call in calls.items():
            start = clock()
            call()
            times[name].append(clock() - start)
    return {name: min(seconds) * 1e6 for name, seconds in times.items()}


def time_on_host(contenders: Contenders, calls: int) -> dict[str, float]:
    """Wall time of eager calls. A GPU is idle at the start of a round and not waited for."""

    def loop(contender: Callable[[int], object]) -> Callable[[], float]:
        def measure() -> float:
            contender(0)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                contender(0)
            return (time.perf_counter() - start) * 1e6 / calls

        return measure

    return _medians({name: loop(contender) for name, contender in contenders.items()})


def time_call(call: Callable[[], object]) -> float:
    """Wall time, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def time_whole_calls(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    for call in calls.values():
        call()
    return _medians({name: partial(time_call, call) for name, call in calls.items()}, rounds)
