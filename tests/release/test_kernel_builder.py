"""The real kernel-builder, on a copy that holds only what Nix would see."""

import sys
from pathlib import Path

import pytest
import torch

from builder import cuda, manifest

from .tools import ROOT, copy_files, install_and_use, library_in, python, run, run_tests_against


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    folder = cuda.find_nvcc(torch.version.cuda, tmp_path_factory.mktemp("nvcc")).path.parent.parent
    # torch's CMake files look for this library, even for a CPU build.
    if not (folder / "lib64" / "libnvrtc.so").exists():
        nvrtc = next(Path(torch.__file__).parent.parent.glob("nvidia/*/lib/libnvrtc.so.*"))
        (folder / "lib64" / "libnvrtc.so").symlink_to(nvrtc)
    return folder


@pytest.fixture(scope="module", params=["CPU", "CUDA"])
def variants(request, toolkit, tmp_path_factory):
    project = tmp_path_factory.mktemp(f"builder{request.param}")
    copy_files([ROOT / "flake.nix", *manifest.build_inputs(), *ROOT.glob("tests/**/*.py")], project)
    run("kernel-builder", "check-config", project)
    run("kernel-builder", "create-pyproject", "--unique-id", "test", project)
    settings = {
        "GPU_LANG": request.param,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_PREFIX": project / "build",
        "Python3_EXECUTABLE": sys.executable,
        "CMAKE_CUDA_COMPILER": toolkit / "bin" / "nvcc",
        "CUDAToolkit_ROOT": toolkit,
        "CUDA_TOOLKIT_ROOT_DIR": toolkit,
    }
    run(
        "cmake",
        "-B",
        "work",
        "-G",
        "Ninja",
        *(f"-D{k}={v}" for k, v in settings.items()),
        cwd=project,
    )
    run("cmake", "--build", "work", "--target", "install", cwd=project)
    run("kernel-builder", "hash", project)
    run("kernel-builder", "check-builds", project)
    (variant,) = (project / "build").glob("torch*")
    assert request.param.lower() in library_in(variant).name
    return project / "build"


def test_the_tests_pass(variants):
    run_tests_against(variants)


def test_its_variants_become_wheels(variants, tmp_path):
    python("-m", "builder.wheels", variants, "--out", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    install_and_use(wheel, tmp_path / "site")
