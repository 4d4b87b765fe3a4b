"""The steps of `nix build` and `nix run .#ci-test`, with the real kernel-builder.

They follow nix-builder/lib/extension/torch/arch.nix and build.nix of huggingface/kernels, on a copy
that holds only what Nix would see. As there, GCC 14 builds the CPU variant and GCC 13 the one for
CUDA 12.6, both as C++20.
"""

import os
import platform
import re
import shutil
import sys

import pytest

from builder import manifest

from .tools import (
    ROOT,
    check_abi,
    conda_environment,
    copy_files,
    install_and_use,
    library_in,
    python,
    run,
    run_tests_against,
)

SUBDIR = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
GXX = f"bin/{platform.machine()}-conda-linux-gnu-g++"
# Nix's GCC also links statically what manylinux_2_28's libstdc++ lacks. Its torch for the CPU names
# no CUDA library to link with; PyPI's does.
LINKER_FLAGS = "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL,--as-needed"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    copy_files([*manifest.build_inputs(), *ROOT.glob("tests/**/*.py")], folder)
    run("kernel-builder", "check-config", folder)
    # These two take every branch of the source. The release command compiles for all the others.
    config = folder / "build.toml"
    config.write_text(re.sub(r'\["8\.0", .*\]', '["8.0", "9.0+PTX"]', config.read_text()))
    run("kernel-builder", "create-pyproject", "--unique-id", "test", folder)
    return folder


@pytest.fixture(scope="module", params=manifest.GENERAL["backends"])
def variant(request, source, tmp_path_factory):
    work, result = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("result")
    glibc = f"sysroot_{SUBDIR}=2.28"
    cuda = "cuda-version=12.6", "cuda-nvcc", "cuda-cudart-dev", "cuda-cccl", "cuda-nvrtc-dev"
    # The CMake files of PyPI's torch look for a toolkit even in a CPU build.
    toolkit = conda_environment("cuda-12.6", *cuda, f"gxx_{SUBDIR}=13", glibc)
    is_cpu = request.param == "cpu"
    gcc = conda_environment("gcc-14", f"gxx_{SUBDIR}=14", glibc) if is_cpu else toolkit
    settings = {
        "GPU_LANG": request.param.upper(),
        "BUILD_ALL_SUPPORTED_ARCHS": "ON",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_PREFIX": result,
        "CMAKE_SKIP_RPATH": "ON",
        "Python3_EXECUTABLE": sys.executable,
        "CMAKE_CXX_COMPILER": gcc / GXX,
        "CMAKE_CUDA_HOST_COMPILER": toolkit / GXX,
        "CMAKE_CUDA_COMPILER": toolkit / "bin" / "nvcc",
        "CUDA_TOOLKIT_ROOT_DIR": toolkit / "targets" / f"{platform.machine()}-linux",
        "CMAKE_MODULE_LINKER_FLAGS": LINKER_FLAGS,
    }
    run("cmake", "-S", source, "-B", work, "-GNinja", *(f"-D{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", work, "--target", "install")
    shutil.rmtree(result / f"_{manifest.PACKAGE}_{request.param}_test")
    run("kernel-builder", "hash", result)
    for path in result.rglob("*"):
        os.utime(path, (1, 1))  # as in Nix's store
    (built,) = result.iterdir()
    assert built.name.startswith(f"torch-stable-abi210-{'cpu' if is_cpu else 'cu126'}-")
    return built


@pytest.fixture(scope="module")
def nix_packages(tmp_path_factory):
    """The releases that kernel-builder's Nix code pins, which are older than ours."""
    folder = tmp_path_factory.mktemp("packages")
    pins = "kernels==0.16.2", "transformers==5.3.0", "huggingface-hub==1.11.0"
    python("-m", "pip", "install", "--no-compile", "--target", folder, *pins)
    return folder


def test_the_checks_after_a_build(variant):
    check = check_abi(variant.parent)
    assert check.returncode == 0 and library_in(variant).name in check.stdout, check.stdout
    run("kernel-builder", "check-builds", variant.parent)
    for path in manifest.package_files():
        assert (variant / path.relative_to(manifest.PACKAGE_FOLDER)).is_file()


def test_ci_test(source, variant, nix_packages):
    command = "-m", "pytest", source / "tests", "-m", "kernels_ci", "-p", "no:cacheprovider"
    # Our own huggingface-hub declares a pytest plugin that Nix's lacks.
    output = python(
        *command, PYTHONPATH=f"{variant}:{nix_packages}", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
    )
    assert " passed" in output


def test_the_operations(variant):
    """The other tests are mostly of Python code, which no compiler changes."""
    operations = "attention", "experts", "gemm", "gemm_cpu", "quantized", "rmsnorm", "sampling"
    files = [f"test_{name}.py" for name in (*operations, "same_bits", "loading")]
    run_tests_against(variant, "-k", " or ".join(files))


def test_it_becomes_a_wheel(variant, tmp_path):
    python("-m", "builder.wheels", variant.parent, "--out", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    install_and_use(wheel, tmp_path / "site")
