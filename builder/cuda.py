"""Which GPUs to build for, and with which compiler."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .manifest import CUDA_SECTIONS, GENERAL, Section

# Pinned one by one: the meta-packages mix releases.
_PIP_COMPILER = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
]


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _plain(arch: str) -> str:
    return arch.removesuffix("+PTX").rstrip("a")


@dataclass(frozen=True)
class Nvcc:
    path: Path

    @property
    def version(self) -> tuple[int, ...]:
        return _version(_output(self.path, "--version").partition("release ")[2])

    def supports(self, arch: str) -> bool:
        name = f"compute_{_plain(arch).replace('.', '')}"
        return name in _output(self.path, "--list-gpu-arch").split()


def wanted_archs(torch_cuda: str | None) -> list[str]:
    """From TORCH_CUDA_ARCH_LIST, or else from the GPUs present. None means a CPU-only build."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if listed is not None:
        archs = re.findall(r"[^;,\s]+", listed)
        for arch in archs:
            if not re.fullmatch(r"All|\d+\.\da?(\+PTX)?", arch):
                sys.exit(
                    f'TORCH_CUDA_ARCH_LIST must be like "8.0;9.0+PTX" or "All", got {listed!r}'
                )
        return archs
    if not torch_cuda or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return sorted(set(answer.stdout.split())) if answer.returncode == 0 else []


def archs_by_section(wanted: list[str], nvcc: Nvcc) -> list[tuple[Section, list[str]]]:
    """A section for one architecture alone, such as 9.0a, gets none unless that is wanted."""
    if wanted == ["All"]:
        return [
            (s, [arch for arch in s.capabilities if nvcc.supports(arch)]) for s in CUDA_SECTIONS
        ]
    oldest = min(_version(arch) for section in CUDA_SECTIONS for arch in section.capabilities)
    usable = sorted({a.replace("a", "") for a in wanted if a != "All" and _version(a) >= oldest})
    if not usable:
        sys.exit(
            f"The GPU kernels need compute capability {oldest[0]}.{oldest[1]} or later, got "
            f'{", ".join(wanted)}. Set TORCH_CUDA_ARCH_LIST="" for a CPU-only build.'
        )
    return [
        (section, [arch for arch in section.capabilities if _plain(arch) in map(_plain, usable)])
        if all(arch.endswith("a") for arch in section.capabilities)
        else (section, usable)
        for section in CUDA_SECTIONS
    ]


def find_nvcc(torch_cuda: str | None, folder: Path) -> Nvcc:
    """CUDACXX; or an installed nvcc whose builds this torch loads; or pip's, put in `folder`."""
    if chosen := os.environ.get("CUDACXX"):
        return Nvcc(Path(chosen))
    if not torch_cuda:
        sys.exit(
            "A CUDA build needs a CUDA build of torch. Install one, or unset TORCH_CUDA_ARCH_LIST."
        )
    newest = _version(torch_cuda)
    oldest = max(_version(GENERAL["cuda"]["minver"]), (newest[0], 0))
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    for path in (shutil.which("nvcc"), shutil.which("nvcc", path=f"{home}/bin")):
        if path and oldest <= Nvcc(Path(path)).version <= newest:
            return Nvcc(Path(path))
    if newest[0] != 13:
        sys.exit(
            f"This torch is built for CUDA {torch_cuda}, and pip has a full nvcc only for CUDA 13. "
            f"Install a CUDA toolkit from {oldest[0]}.{oldest[1]} to {torch_cuda} and put its nvcc "
            "on PATH, or install a CUDA 13 build of torch, or load the Hub's build with get_kernel."
        )
    # In a folder of its own, because torch pins other releases of the same packages.
    toolkit = folder / "nvidia" / "cu13"
    if not (toolkit / "lib64").exists():
        print("No suitable nvcc is installed: fetching CUDA 13.0's with pip", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target"]
        subprocess.run([*pip, str(folder), *_PIP_COMPILER], check=True)
        (toolkit / "lib" / "libcudart.so").symlink_to("libcudart.so.13")
        (toolkit / "lib64").symlink_to("lib")
    return Nvcc(toolkit / "bin" / "nvcc")
