"""Run by CMake: turns build.toml and this machine into the variables that CMakeLists.txt reads."""

import hashlib
import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from . import cuda, manifest


def _cmake_archs(archs: list[str]) -> list[str]:
    return [
        a.replace(".", "").removesuffix("+PTX") + ("" if "+PTX" in a else "-real") for a in archs
    ]


def _build_id(backend: dict[str, Any], variant: str) -> str:
    """The same for the same sources and targets, wherever they are built."""
    digest = hashlib.sha256(json.dumps([backend, variant]).encode())
    for path in manifest.build_inputs():
        digest.update(path.read_bytes())
    return f"_{manifest.PACKAGE}_{backend['type']}_{digest.hexdigest()[:10]}"


def configure(folder: Path) -> None:
    variables: dict[str, Any] = {}
    sections: list[tuple[manifest.Section, list[str]]] = [(manifest.BINDING, [])]
    backend: dict[str, Any] = {"type": "cpu"}
    if wanted := cuda.wanted_archs(torch.version.cuda):
        nvcc = cuda.find_nvcc(torch.version.cuda, folder / "nvcc")
        chosen = cuda.archs_by_section(wanted, nvcc)
        sections += [(section, archs) for section, archs in chosen if archs]
        backend = {"type": "cuda", "archs": sorted({a for _, archs in chosen for a in archs})}
        target = "cu{}{}".format(*nvcc.version)
        variables["NVCC"] = nvcc.path
        variables["OMITTED"] = [f"QK_WITHOUT_{s.name.upper()}" for s, archs in chosen if not archs]
        print(f"Building CUDA and CPU code, for {', '.join(backend['archs'])}, with {nvcc.path}")
    else:
        target = "cpu"
        print("Building CPU code only: no GPU is present, and TORCH_CUDA_ARCH_LIST names none")

    abi_major, abi_minor = map(int, manifest.STABLE_ABI.split("."))
    variant = f"torch-stable-abi{abi_major}{abi_minor}-{target}-{platform.machine()}-linux"
    name = _build_id(backend, variant)
    variables |= {
        "NAME": name,
        "VARIANT": variant,
        "PACKAGE": manifest.PACKAGE,
        "INPUTS": manifest.build_inputs(),
        "TORCH": Path(torch.__file__).parent,
        "TORCH_ABI": hex(abi_major << 56 | abi_minor << 48),
        "SECTIONS": [section.name for section, _ in sections],
    }
    for section, archs in sections:
        variables[f"{section.name}_SOURCES"] = [manifest.ROOT / path for path in section.sources]
        variables[f"{section.name}_INCLUDES"] = [manifest.ROOT / path for path in section.includes]
        variables[f"{section.name}_ARCHS"] = _cmake_archs(archs)
    with (folder / "plan.cmake").open("w", encoding="utf-8") as plan:
        for key, value in variables.items():
            text = ";".join(map(str, value)) if isinstance(value, list) else value
            plan.write(f"set(QK_{key} [==[{text}]==])\n")

    metadata = {key: manifest.GENERAL[key] for key in ("name", "version", "license")}
    metadata |= {"id": name, "python-depends": [], "backend": backend}
    (folder / "metadata.json").write_text(json.dumps(metadata))


if __name__ == "__main__":
    configure(Path(sys.argv[1]))
