"""Capturing a CUDA graph without waiting for the GPU or emptying the allocator's cache."""

import threading
from typing import Callable

import torch


class _Latest(threading.local):
    """Each GPU's last graph and its stream. The next graph takes over its few megabytes, which
    torch would otherwise hold, for every graph, until memory runs out."""

    def __init__(self) -> None:
        self.by_device: dict[int, tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]] = {}


_latest = _Latest()


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that repeats `work`'s kernels, which have not run yet. `work` must leave
    its results in tensors that existed before."""
    device = torch.cuda.current_device()
    previous, stream = _latest.by_device.get(device) or (None, torch.cuda.Stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(
            pool=previous.pool() if previous else None, capture_error_mode="thread_local"
        )
        try:
            work()
        finally:
            graph.capture_end()
    _latest.by_device[device] = graph, stream
    return graph.replay
