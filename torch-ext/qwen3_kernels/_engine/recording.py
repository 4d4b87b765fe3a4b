"""Repeating a step's launches without Python."""

import weakref
from typing import Callable

import torch
from torch import Tensor

from .._functional.library import ops

_replay = ops.replay_recording.default


def _forget(device: Tensor, name: int) -> None:
    """The garbage collector may call this in the middle of a trace, which must not see it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        ops.forget_recording(device, name)


class Recording:
    """Of the launches of `work`, which do not run until it is replayed. `work` may use only this
    package's kernels, on tensors that it returns, that `buffers` holds, or that are alive at each
    replay."""

    def __init__(
        self, device: torch.device, work: Callable[[], tuple[Tensor, ...]], buffers: object
    ) -> None:
        self._device, self._buffers = torch.empty(0, device=device), buffers
        weakref.finalize(self, _forget, self._device, id(self)).atexit = False
        try:
            ops.start_recording(self._device, id(self))
            self._results = work()
            ops.stop_recording(self._device)
        except BaseException:  # unlike `finally`, this covers an interrupt of the line above
            ops.stop_recording(self._device)
            raise

    def __call__(self) -> tuple[Tensor, ...]:
        _replay(self._device, id(self))
        return self._results
