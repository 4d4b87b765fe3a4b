"""The benchmark's command line."""

import argparse
import importlib
import importlib.metadata
from pathlib import Path

import torch

from . import report
from .timer import Point

CPU_SUITES = ("host", "cpu")
SUITES = (
    "rmsnorm",
    "gemm",
    "sampling",
    "generate",
    "attention",
    "first_token",
    "rollouts",
    "training",
    "experts",
    "packed",
    *CPU_SUITES,
)
LIBRARIES = ("transformers", "flashinfer-python", "liger-kernel", "humming-kernels")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="./run benchmark", description="Times us beside the peers."
    )
    parser.add_argument(
        "--only", nargs="+", choices=SUITES, help="default: all, or with no GPU, host and cpu"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="folder for tables, JSON and plots"
    )
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    suites = options.only or (SUITES if has_gpu else CPU_SUITES)
    if not has_gpu and not set(suites) <= set(CPU_SUITES):
        parser.error("no GPU is present, and only the host and cpu suites run without one")

    machine = {
        "GPU": torch.cuda.get_device_name() if has_gpu else "none",
        "torch": torch.__version__,
    }
    for name in LIBRARIES:
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            machine[name] = found.version
    points: list[Point] = []
    for suite in suites:
        torch.manual_seed(0)
        for point in importlib.import_module(f".{suite}", __package__).run():
            print(
                point.table,
                *(f"{k}: {v}" for k, v in report.cells(point).items()),
                sep=" | ",
                flush=True,
            )
            points.append(point)
        report.write(points, machine, options.out)
    print(f"Wrote {options.out / 'results.md'} and results.json")


if __name__ == "__main__":
    main()
