"""Small products that take every compiled GEMM kernel down each of its ways in and out."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from . import reference
from .helpers import HALVES, randn
from .launches import HOPPER
from .package import qk


class Tiling(NamedTuple):
    """See kernel_src/gemm/tuning.h."""

    flipped: int
    width: int
    warpgroups: int
    group_rows: int
    weight_cluster: int
    token_cluster: int
    cycles: int


class Product(NamedTuple):
    form: str  # plain, add, fp32 (the type of `out`), qkv or swiglu
    m: int
    rows: tuple[int, ...]  # of each weight
    k: int
    dtype: torch.dtype = torch.bfloat16
    format: str | None = None  # of packed weights

    @property
    def bits(self) -> int:
        return {None: 16, "fp8": 8, "int4": 4}[self.format]

    def tilings(self) -> list[Tiling]:
        flags = self.form == "swiglu", self.form == "fp32", self.bits
        fields = qk.ops.gemm_tilings(_on_gpu(), self.m, self.rows, self.k, *flags)
        return list(map(Tiling._make, zip(*[iter(fields)] * len(Tiling._fields), strict=True)))

    def prepare(self):
        """A call on new operands, and a function that gives its reference."""
        n = sum(self.rows)
        shapes = [(self.m, self.k), (n,), (self.m, n), *((rows, self.k) for rows in self.rows)]
        a, bias, residual, *b = (randn(*s, dtype=self.dtype, device="cpu").cuda() for s in shapes)
        given = [qk.quantize(weight, self.format) for weight in b] if self.format else b
        b = [weight.dequantize() for weight in given] if self.format else b
        return {
            "plain": (lambda: qk.gemm(a, *given), lambda: reference.gemm(a, *b)),
            "add": (
                lambda: qk.gemm_add(a, *given, residual, bias),
                lambda: reference.gemm(a, *b, bias, residual),
            ),
            "fp32": (
                lambda: qk.gemm(a, *given, out_dtype=torch.float32),
                lambda: reference.gemm(a, *b),
            ),
            "qkv": (
                lambda: torch.cat(qk.gemm_qkv(a, *given, bias), -1),
                lambda: reference.gemm(a, torch.cat(b), bias),
            ),
            "swiglu": (lambda: qk.gemm_swiglu(a, *given), lambda: reference.swiglu(a, *b)),
        }[self.form]


def _on_gpu() -> torch.Tensor:
    return torch.empty(0, device="cuda")


@contextlib.contextmanager
def forced(index: int) -> Iterator[None]:
    """Makes this thread's products take the tiling that has this index in their list."""
    on = _on_gpu()
    qk.ops.force_gemm_tiling(on, index)
    try:
        yield
    finally:
        qk.ops.force_gemm_tiling(on, -1)


# Aligned and odd widths of `out`. K ends inside a stage, or goes round the ring of stages.
_FORMS = [
    ("add", (328,), 200 if HOPPER else 1544),
    ("add", (203,), 72),
    ("fp32", (136,), 64),
    ("qkv", (264, 272, 40), 128),
    ("swiglu", (200, 200), 136),
    ("swiglu", (75, 75), 64),
]
_PACKED_FORMS = [
    ("add", (328,), 512),
    ("fp32", (203,), 256),
    ("qkv", (264, 272, 40), 256),
    ("swiglu", (200, 200), 768),
]
# Blocks take several tiles, or many stages.
_LARGER = [
    Product("add", 1100, (4104,), 64),
    Product("swiglu", 600, (4104, 4104), 72),
    Product("qkv", 40, (6000, 1000, 8), 64),
    Product("plain", 40000, (24,), 64),  # a band is as long as a wave, and another follows
    Product("add", 500, (1000,), 192),  # one wave, whose clusters read the same weights
    Product("plain", 13, (72,), 6152),
    Product("add", 130, (136,), 2048),
    Product("add", 1100, (4104,), 256, format="fp8"),
    Product("swiglu", 600, (4104, 4104), 256, format="int4"),
    Product("plain", 13, (72,), 6144, format="int4"),
    Product("add", 3, (30000,), 256, format="fp8"),
]


def cases() -> Iterator[tuple[Product, int]]:
    """Products, each with the index of a tiling to force."""
    turn = itertools.count()
    forms = [(None, form) for form in _FORMS] + [*itertools.product(["fp8", "int4"], _PACKED_FORMS)]
    for dtype, (format, (form, rows, k)) in itertools.product(HALVES, forms):
        seen = set()
        for m in range(5, 262, 8):
            product = Product(form, m, rows, k, dtype, format)
            by_kernel: dict[tuple[int, ...], list[int]] = {}
            for index, tiling in enumerate(product.tilings()):
                if HOPPER or m > min(tiling.group_rows, 56):  # more than one tile of tokens
                    # Hopper's narrowest packed kernel has another loop for several warpgroups.
                    uses_mma = bool(format) and tiling.width == 8 and tiling.warpgroups > 1
                    kernel = (*tiling[: 2 if HOPPER else 4], uses_mma)
                    by_kernel.setdefault(kernel, []).append(index)
            for kernel in sorted(by_kernel.keys() - seen):
                # Clusters and the number of warpgroups vary from one to the next.
                yield product, by_kernel[kernel][next(turn) * 7 % len(by_kernel[kernel])]
            seen |= by_kernel.keys()
    for product in _LARGER:
        tilings = product.tilings()
        ranked = sorted(range(len(tilings)), key=lambda index: -tilings[index].cycles)
        # The best of each arrangement.
        for index in {(tilings[i].flipped, *tilings[i][4:6]): i for i in ranked}.values():
            yield product, index


def exercise() -> None:
    for product, group in itertools.groupby(cases(), lambda case: case[0]):
        call, _ = product.prepare()
        for _, index in group:
            with forced(index):
                call()
