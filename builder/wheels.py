"""Turns variant folders, ours or those that Nix builds, into wheels."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .manifest import PACKAGE, PROJECT, ROOT


def pack(variant: Path, folder: Path) -> None:
    *_, target, machine, _ = variant.name.split("-")
    version = f"{PROJECT['version']}+{target}"
    with tempfile.TemporaryDirectory() as tree:
        package, info = Path(tree, PACKAGE), Path(tree, f"{PACKAGE}-{version}.dist-info")
        # The folder named after the package is an alias, which only the Hub needs.
        skipped = shutil.ignore_patterns(PACKAGE, "__pycache__")
        shutil.copytree(variant, package, ignore=skipped, copy_function=shutil.copyfile)
        metadata = json.loads((package / "metadata.json").read_text())
        metadata.pop("digest", None)  # it lists the alias, and a wheel has hashes of its own
        (package / "metadata.json").write_text(json.dumps(metadata))
        (info / "licenses").mkdir(parents=True)
        shutil.copyfile(ROOT / "LICENSE", info / "licenses" / "LICENSE")
        fields = [
            "Metadata-Version: 2.4",
            f"Name: {PROJECT['name']}",
            f"Version: {version}",
            f"Summary: {PROJECT['description']}",
            f"License-Expression: {PROJECT['license']}",
            "License-File: LICENSE",
            f"Requires-Python: {PROJECT['requires-python']}",
            *(f"Requires-Dist: {dependency}" for dependency in PROJECT["dependencies"]),
        ]
        (info / "METADATA").write_text("\n".join(fields) + "\n")
        tag = f"cp39-abi3-manylinux_2_28_{machine}"
        (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "wheel", "pack", "-d", folder, tree], check=True)


def pack_all(variants: Path, folder: Path) -> None:
    found = sorted(variants.glob("torch-stable-abi*-linux"))
    if not found:
        sys.exit(f"{variants} holds no folder named torch-stable-abi*-linux")
    for variant in found:
        if not any(variant.glob("*.abi3.so")):
            sys.exit(f"{variant} holds no library")
        pack(variant, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./run wheels", description=__doc__)
    parser.add_argument("variants", type=Path, help="such as build, or Nix's result")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    pack_all(options.variants, options.out)
