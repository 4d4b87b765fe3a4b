"""Weights in 8 or 4 bits. kernel_src/gemm/formats.h describes their layouts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from .tensors import FLOAT_DTYPES

BLOCK = 128  # the columns that `quantize` gives one scale, and the rows too in FP8
RUN = 32  # the 4-bit codes that are packed together

_FP8_MAX, _INT4_MAX = 448, 15
_ZERO_MASK = 31
# Work in fp32 goes by pieces of about this many values, so that it needs little memory.
_PIECE = 1 << 24


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A packed `[N, K]` weight, or a stack of them for `experts`."""

    codes: Tensor
    scales: Tensor
    columns: int
    block: int  # the columns that share a scale: a power of two
    dtype: torch.dtype  # of `dequantize()`

    @property
    def format(self) -> str:
        return "fp8" if self.codes.dtype == torch.float8_e4m3fn else "int4"

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.columns))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return self.codes.shape[0]

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {list(self.shape)}, {self.dtype}, {self.device})"

    def to(self, target: Union[torch.device, str, int, torch.dtype]) -> "QuantizedWeight":
        """On another device, or with another dtype for `dequantize()`."""
        codes, scales, dtype = self.codes, self.scales, self.dtype
        if isinstance(target, torch.dtype):
            dtype = target
        else:
            codes, scales = codes.to(target), scales.to(target)
        return QuantizedWeight(codes, scales, self.columns, self.block, dtype)

    def dequantize(self, dtype: Optional[torch.dtype] = None) -> Tensor:
        """The values that a product with activations of `dtype` multiplies by."""
        out = self.codes.new_empty(self.shape, dtype=dtype or self.dtype)
        is_fp8, step = self.format == "fp8", _piece_length(self.shape)
        rows_of_a_scale = BLOCK if is_fp8 and out.dim() == 2 else 1
        pieces = self.codes.split(step), self.scales.split(step // rows_of_a_scale)
        for index, (codes, scales) in enumerate(zip(*pieces)):
            if is_fp8:
                values = _from_fp8(codes, scales, self.block)
            else:
                values = _from_int4(codes, scales, self.block, out.dtype)
            out[index * step : (index + 1) * step] = values[..., : self.columns]
        return out


Weight = Union[Tensor, QuantizedWeight]


@torch.no_grad()
def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Rounds an `[N, K]` weight, or a stack of them, to the nearest values of a format.

    "fp8" is e4m3 with a scale for each 128 x 128 block. "int4" has a scale and a zero point for
    each 128 values along K.
    """
    if format not in ("fp8", "int4"):
        raise RuntimeError(f'format must be "fp8" or "int4", got {format!r}')
    if not isinstance(weight, Tensor) or weight.dtype not in FLOAT_DTYPES:
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise RuntimeError(f"weight must be a tensor of float16, bfloat16 or float32, got {found}")
    if weight.dim() not in (2, 3):
        raise RuntimeError(f"weight must be [N, K] or [experts, N, K], got {list(weight.shape)}")
    convert, pieces = (
        _to_fp8 if format == "fp8" else _to_int4,
        weight.split(_piece_length(weight.shape)),
    )
    codes, scales = map(torch.cat, zip(*(convert(piece.contiguous()) for piece in pieces)))
    return QuantizedWeight(codes, scales, weight.shape[-1], BLOCK, weight.dtype)


def pack_codes(codes: Tensor) -> Tensor:
    """From uint8 values below 16. A row's last run is filled up with its last value."""
    if spare := -codes.shape[-1] % RUN:
        codes = torch.cat([codes, codes[..., -1:].expand(*codes.shape[:-1], spare)], -1)
    first, second, third, fourth = codes.unflatten(-1, (codes.shape[-1] // RUN, 4, 8)).unbind(-2)
    halves = codes.new_empty(*first.shape, 2)
    halves[..., 0], halves[..., 1] = first | second << 4, third | fourth << 4
    return halves.view(torch.int16).flatten(-3)


def pack_scales(scales: Tensor, zeros: Tensor) -> Tensor:
    """A scale keeps 19 bits of its significand, so one of 16 bits stays exact."""
    return (scales.float().view(torch.int32) & ~_ZERO_MASK | zeros.int()).contiguous()


def count_blocks(values: int, each: int) -> int:
    return -(-values // each)


def unpacked(
    values: Tensor, scales: Optional[Tensor], block: int, columns: int, dtype: torch.dtype
) -> Tensor:
    """A weight as the native operations take it: with `scales`, `values` are its codes."""
    if scales is None:
        return values
    return QuantizedWeight(values, scales, columns, block, dtype).dequantize()


def share_a_launch(weights: Sequence[Weight]) -> bool:
    return QuantizedWeight not in map(type, weights) or len(set(map(_kind, weights))) == 1


def check_columns(name: str, weight: Weight, columns: Sequence[int]) -> None:
    """The native checks see only the codes, which may be filled up."""
    if isinstance(weight, QuantizedWeight) and (weight.columns,) != tuple(columns):
        raise RuntimeError(f"{name} must have {list(columns)} columns, got {list(weight.shape)}")


def save_operands(ctx: Any, *operands: Optional[Weight]) -> None:
    """As save_for_backward. Packed ones stay packed until `saved_operands`."""
    ctx.packed = [w if isinstance(w, QuantizedWeight) else None for w in operands]
    ctx.save_for_backward(*(None if isinstance(w, QuantizedWeight) else w for w in operands))


def saved_operands(ctx: Any) -> list[Any]:
    return [t if w is None else w.dequantize() for t, w in zip(ctx.saved_tensors, ctx.packed)]


def _kind(weight: Weight) -> tuple[object, ...]:
    return (weight.codes.dtype, weight.block) if isinstance(weight, QuantizedWeight) else ()


def _piece_length(shape: torch.Size) -> int:
    """Along the first dimension. A matrix is cut between blocks."""
    unit = BLOCK if len(shape) == 2 else 1
    return unit * max(1, _PIECE // max(1, unit * shape[1:].numel()))


def _in_blocks(values: Tensor, dim: int, size: int) -> Tensor:
    """Splits a dimension, counted from the end, in two, and fills its last block with zeros."""
    count = count_blocks(values.shape[dim], size)
    padding = (0, 0) * (-dim - 1) + (0, count * size - values.shape[dim])
    return F.pad(values, padding).unflatten(dim, (count, size))


def _to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = _in_blocks(_in_blocks(values.float(), -2, BLOCK), -1, BLOCK)
    scales = blocks.abs().amax((-3, -1), keepdim=True) / _FP8_MAX
    scales = scales.masked_fill(scales == 0, 1)
    codes = (blocks / scales).clamp_(-_FP8_MAX, _FP8_MAX).flatten(-2).flatten(-3, -2)
    codes = codes[..., : values.shape[-2], : values.shape[-1]]
    return codes.to(torch.float8_e4m3fn).contiguous(), scales[..., 0, :, 0]


def _to_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = _in_blocks(values.float(), -1, BLOCK)
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, True).clamp(min=0)
    least = high / _INT4_MAX - low / _INT4_MAX
    near = least.to(values.dtype)  # a product rounds it so, and rounding up keeps all in range
    rounded = near.nextafter(torch.full_like(near, torch.inf)).where(near < least, near)
    bits = rounded.float().view(torch.int32) & ~_ZERO_MASK
    scales = bits.view(torch.float32).masked_fill(bits == 0, 1)
    zeros = (-low / scales).round().nan_to_num().clamp(0, _INT4_MAX)
    codes = (blocks / scales).round_().add_(zeros).nan_to_num_().clamp_(0, _INT4_MAX)
    codes = codes.to(torch.uint8).flatten(-2)[..., : values.shape[-1]]
    return pack_codes(codes), pack_scales(scales[..., 0], zeros[..., 0])


def _from_fp8(codes: Tensor, scales: Tensor, block: int) -> Tensor:
    scales = scales.repeat_interleave(BLOCK, -2)[..., : codes.shape[-2], :, None]
    return (_in_blocks(codes.float(), -1, block) * scales).flatten(-2)


def _from_int4(codes: Tensor, words: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    runs = codes.unflatten(-1, (codes.shape[-1] // 8, 1, 8))
    shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=codes.device)[:, None]
    values = _in_blocks((runs >> shifts & _INT4_MAX).flatten(-3).float(), -1, block)
    scales, zeros = (words & ~_ZERO_MASK).view(torch.float32).to(dtype), words & _ZERO_MASK
    return ((values - zeros[..., None]) * scales[..., None]).flatten(-2)
