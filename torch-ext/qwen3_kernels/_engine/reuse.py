"""What a short call leaves for the next: its recorded step, which takes milliseconds to make.

A recording knows its tensors only by address. So it is used again only if all that it reads lies
where it did, and has the same shape, whatever the values now are. No weight is kept alive.
"""

from collections.abc import Iterable
from typing import Callable, Optional

import torch
from torch import Tensor

from .._functional.quantized import QuantizedWeight
from .recording import Recording


class Reused:
    """For one call at a time, on one stream."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._inputs: Optional[list[object]] = None
        self._recording: Optional[Recording] = None

    def empty(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """The last tensor of this name, if it is alike."""
        if (old := self._tensors.get(name)) is None or (old.shape, old.dtype) != (
            shape,
            like.dtype,
        ):
            self._tensors[name] = like.new_empty(shape)
        return self._tensors[name]

    def copy(self, name: str, values: Tensor) -> Tensor:
        return self.empty(name, values, *values.shape).copy_(values)

    def recording(
        self, inputs: Iterable[object], record: Callable[[], Optional[Recording]]
    ) -> Optional[Recording]:
        """`inputs` must hold every tensor and setting that `record` would use."""
        described: list[object] = []
        _describe(inputs, described)
        if described != self._inputs:
            self._inputs = self._recording = None  # its memory may serve the next
            self._recording = record()
            self._inputs = described
        return self._recording


class Shelf:
    """Holds what a model's last short call left. A call takes it, so threads share nothing."""

    def __init__(self) -> None:
        self._left: list[tuple[object, Reused]] = []

    def take(self, device: torch.device) -> Reused:
        try:
            setting, reused = self._left.pop()
        except IndexError:
            return Reused()
        return reused if setting == _setting(device) else Reused()

    def leave(self, device: torch.device, reused: Reused) -> None:
        self._left = [(_setting(device), reused)]


def _setting(device: torch.device) -> object:
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return device, stream, torch.is_inference_mode_enabled()


def _describe(parts: Iterable[object], described: list[object]) -> None:
    for part in parts:
        if isinstance(part, (tuple, list)):
            _describe(part, described)
        elif isinstance(part, Tensor):
            described += part.data_ptr(), part.shape, part.stride(), part.dtype
        elif isinstance(part, QuantizedWeight):
            _describe((part.codes, part.scales, part.columns, part.block), described)
        else:
            described.append(part)
