"""Reading single tensors from a checkpoint's safetensors files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = ("F16", "BF16", "F32")


class Entry(NamedTuple):
    file: str
    dtype: str  # as safetensors names it
    shape: list[int]


class Checkpoint:
    def __init__(self, files: Sequence[str]) -> None:
        self._open: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        for file in files:
            for name in (names := self._reader(file)).keys():  # noqa: SIM118
                piece = names.get_slice(name)
                self.entries[name] = Entry(file, piece.get_dtype(), piece.get_shape())
        self.release()

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise ValueError(f"the checkpoint has no tensor {name}")
        return self.entries[name]

    def check(self, name: str, dtypes: Sequence[str], shape: Sequence[int]) -> None:
        _, dtype, found = self.entry(name)
        if dtype not in dtypes or found != list(shape):
            raise ValueError(
                f"the checkpoint's {name} must be {' or '.join(dtypes)} of shape {list(shape)}, "
                f"got {dtype} of shape {found}"
            )

    def read(
        self, name: str, dtypes: Sequence[str], shape: Sequence[int], device: torch.device
    ) -> Tensor:
        """A copy, so that the file may change afterwards."""
        self.check(name, dtypes, shape)
        return self._reader(self.entries[name].file).get_tensor(name).to(device, copy=True)

    def release(self) -> None:
        """Unmaps the files. Until then, all that was read counts as the process's memory."""
        self._open.clear()

    def _reader(self, file: str) -> Any:
        from safetensors import SafetensorError, safe_open

        if file not in self._open:
            try:
                self._open[file] = safe_open(file, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"the checkpoint's file {file} is damaged: {error}") from None
        return self._open[file]
