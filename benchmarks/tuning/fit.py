"""Fits the constants in cost.h to sweeps, and reports how much time the model's choices lose."""

import argparse
import ctypes
import gzip
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parent.parent / "kernel_src"
HEADER = SOURCES / "gemm" / "sm90" / "cost.h"
CONSTANT = re.compile(r"(?m)^(  double \w+ = )([\d.e+-]+);")

DOUBT = 0.01  # tilings that seem this close to the best may be chosen too, which smooths the loss
NEAR = 0.1  # errors count less and less for tilings that are further behind than this
STEPS, RATE = 150, 0.06

Array = np.ndarray[Any, Any]


def is_held_out(name: str) -> bool:
    """Two of the six models, and every third random shape."""
    return name in ("1.7B", "14B") or (name.startswith("random") and int(name[7:]) % 3 == 0)


def read_costs() -> Array:
    return np.array([float(value) for _, value in CONSTANT.findall(HEADER.read_text())])


def compile_model() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{SOURCES}", f"-o{folder}/model.so"]
        subprocess.run(["c++", *flags, HERE / "model.cpp"], check=True)
        return ctypes.CDLL(f"{folder}/model.so")


class Samples:
    """Timed tilings, one product after another. All times are logarithms."""

    def __init__(self, products: Sequence[dict[str, Any]], model: ctypes.CDLL) -> None:
        fields = [
            [
                *p["facts"],
                form == "swiglu",
                form == "fp32",
                bits,
                m,
                k,
                *[*rows, 0, 0][:3],
                *tiling[:-1],
            ]
            for p in products
            for form, m, rows, k, bits in [p["product"]]
            for tiling in p["tilings"]
        ]
        self.model, self.fields = model, np.array(fields, np.int32)
        self.has_plain = any(p["product"][-1] == 16 for p in products)
        self.times = np.log([tiling[-1] for p in products for tiling in p["tilings"]])
        self.counts = np.array([len(p["tilings"]) for p in products])
        self.starts = self.counts.cumsum() - self.counts

    def predict(self, costs: Array) -> Array:
        cycles = np.empty(len(self.times))
        self.model.predict(self.fields.ctypes, len(cycles), costs.ctypes, cycles.ctypes)
        return np.log(cycles)

    def behind(self, times: Array) -> Array:
        return times - np.minimum.reduceat(times, self.starts).repeat(self.counts)

    def total(self, values: Array) -> Array:
        """Over each sample's product."""
        return np.add.reduceat(values, self.starts).repeat(self.counts)

    def shares(self, values: Array) -> Array:
        return values / self.total(values)

    def losses(self, costs: Array) -> Array:
        """For each product, how far the model's choice is behind the fastest that was timed."""
        choices = [part.argmin() for part in np.split(self.predict(costs), self.starts[1:])]
        return self.behind(self.times)[self.starts + choices]


def loss(samples: Samples, costs: Array) -> float:
    """The time that choices lose, and the model's errors, which stand for tilings never timed."""
    predicted, behind = samples.predict(costs), samples.behind(samples.times)
    chances = samples.shares(np.exp(-samples.behind(predicted) / DOUBT))
    weights = samples.shares(np.exp(-behind / NEAR))
    errors = predicted - samples.times
    errors -= samples.total(errors * weights)  # only differences within a product matter
    lost = behind + behind**2 / NEAR
    return float(chances @ lost + weights @ errors**2 / NEAR) / len(samples.counts)


def fit(samples: Samples, costs: Array) -> Array:
    """Adam on the logarithms of the constants, with slopes from finite differences. Packed products
    alone set only their own constants."""
    names = [name for name, _ in CONSTANT.findall(HEADER.read_text())]
    is_free = np.array([samples.has_plain or "packed_" in name for name in names])
    mean, square, nudges = np.zeros(len(costs)), np.zeros(len(costs)), np.eye(len(costs)) * 1e-3
    for step in range(1, STEPS + 1):
        slopes = np.array([loss(samples, costs * (1 + n)) for n in nudges]) - loss(samples, costs)
        slopes *= is_free
        mean += 0.2 * (slopes - mean)
        square += (slopes**2 - square) / min(step, 30)
        costs = costs * np.exp(-RATE * (1 - step / STEPS) * mean / (np.sqrt(square) + 1e-7))
    return costs


def report(title: str, groups: dict[str, Samples], costs: Array) -> None:
    for name, samples in groups.items():
        losses = samples.losses(costs)
        mean, most, worst = np.expm1([losses.mean(), np.quantile(losses, 0.95), losses.max()])
        print(
            f"{title}, {len(losses)} {name}: behind the fastest tiling by {mean:.1%} in geometric "
            f"mean, {most:.1%} at the 95th percentile, {worst:.0%} at worst"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="files from benchmarks.tuning.sweep")
    parser.add_argument("--write", action="store_true", help=f"put the result in {HEADER.name}")
    options = parser.parse_args()
    sweeps = [json.loads(gzip.decompress(path.read_bytes())) for path in options.sweeps]
    products = [p | {"facts": sweep["facts"]} for sweep in sweeps for p in sweep["products"]]
    model, costs = compile_model(), read_costs()
    groups = {
        name: Samples([p for p in products if is_held_out(p["name"]) == held_out], model)
        for name, held_out in [("fitted products", False), ("held out", True)]
    }
    report("Before", groups, costs)
    costs = np.array([float(f"{value:.3g}") for value in fit(groups["fitted products"], costs)])
    report("After", groups, costs)
    if options.write:
        values, source = iter(costs), HEADER.read_text()
        HEADER.write_text(CONSTANT.sub(lambda match: f"{match[1]}{next(values):g};", source))


if __name__ == "__main__":
    main()
