"""What build.toml says."""

import sys
from dataclasses import dataclass
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent

_BUILD = tomllib.loads((ROOT / "build.toml").read_text(encoding="utf-8"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
GENERAL = _BUILD["general"]
KERNELS = _BUILD["kernel"]
REPO_ID: str = GENERAL["hub"]["repo-id"]
PACKAGE: str = GENERAL["name"].replace("-", "_")
PACKAGE_FOLDER = ROOT / "torch-ext" / PACKAGE
STABLE_ABI: str = _BUILD["torch"]["stable-abi"]


@dataclass(frozen=True)
class Section:
    name: str
    sources: list[str]
    includes: list[str]
    capabilities: list[str]  # none for the binding and the CPU kernels


BINDING = Section("binding", _BUILD["torch"]["src"], _BUILD["torch"]["include"], [])
CUDA_SECTIONS = [
    Section(name, table["src"], table["include"], table["cuda-capabilities"])
    for name, table in KERNELS.items()
    if table["backend"] == "cuda"
]


def package_files() -> list[Path]:
    extensions = _BUILD["torch"]["pyext"]
    return sorted(path for ext in extensions for path in PACKAGE_FOLDER.rglob(f"*.{ext}"))


def build_inputs() -> list[Path]:
    """Every file that goes into a build. Nix sees these, and the tests."""
    listed = [
        ROOT / name for table in (_BUILD["torch"], *KERNELS.values()) for name in table["src"]
    ]
    return [ROOT / "build.toml", *listed, *package_files()]
