"""Replaces build/ with the manylinux_2_28 variants, CPU and CUDA, and dist/ with their wheels."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from .manifest import ROOT
from .wheels import pack_all

_WORK = ROOT / ".cache" / "release"


def _compiler() -> Path:
    """conda-forge's, which links against the glibc of manylinux_2_28 on any system."""
    machine = platform.machine()
    # Outside the checkout, because this compiler cannot link from a path with a space.
    prefix = Path.home() / ".cache" / "qwen3-kernels" / "toolchain"
    compiler = prefix / "bin" / f"{machine}-conda-linux-gnu-g++"
    if not compiler.exists():
        if not shutil.which("micromamba"):
            sys.exit("A release needs micromamba on PATH, to fetch its compiler")
        subdir = {"x86_64": "linux-64"}.get(machine, f"linux-{machine}")
        packages = [f"gxx_{subdir}=13", f"sysroot_{subdir}=2.28"]
        subprocess.run(
            ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages], check=True
        )
    return compiler


def build_variant(name: str, archs: str) -> None:
    """Adds the variant for `archs`, a TORCH_CUDA_ARCH_LIST, to build/."""
    folder, compiler = _WORK / name, _compiler()
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CUDA_HOST_COMPILER": compiler,
        # nvcc would put each source's absolute path into the names in its anonymous namespaces, and
        # the time too if the source exports only templates.
        "CMAKE_CUDA_FLAGS": (
            "-Xcudafe=--orig_src_path_name=qk -Xcicc=--orig_src_path_name=qk -frandom-seed=qk"
        ),
        # conda-forge's own specs would write the compiler's folder into the library as its RPATH.
        "CMAKE_MODULE_LINKER_FLAGS": "-specs=builtin.specs -static-libstdc++ -static-libgcc",
        "Python_EXECUTABLE": sys.executable,
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    configure = [
        "cmake",
        "-S",
        str(ROOT / "builder"),
        "-B",
        str(folder),
        "-G",
        "Ninja",
        "--no-warn-unused-cli",
        *defines,
    ]
    for command in (configure, ["cmake", "--build", str(folder)]):
        subprocess.run(command, check=True, env=os.environ | {"TORCH_CUDA_ARCH_LIST": archs})


def main() -> None:
    if (ROOT / "result").exists():
        sys.exit(
            "Remove Nix's ./result first: kernel-builder would check and upload it, not build/"
        )
    for output in ("build", "dist"):
        shutil.rmtree(ROOT / output, ignore_errors=True)
    build_variant("cpu", "")
    build_variant("cuda", "All")
    pack_all(ROOT / "build", ROOT / "dist")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--no-isolation", ROOT], check=True)


if __name__ == "__main__":
    main()
