"""What the release command and pip make."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import triton

from .tools import (
    USE_QK,
    attempt,
    check_abi,
    copy_checkout,
    install_and_use,
    library_in,
    python,
    run,
    run_tests_against,
)


def test_the_abi(release):
    check = check_abi(release)
    assert check.returncode == 0, check.stdout
    for library in map(library_in, release.glob("build/torch*")):
        # It passes a variant that has no library, and a library that has no symbol table.
        assert library.name in check.stdout
        assert "@GLIBC_" in run("nm", "--undefined-only", library)
    run("kernel-builder", "check-builds", release)


def test_a_variant_holds_the_package_under_its_name_too(release):
    (variant,) = release.glob("build/*-cpu-*")
    script = "import qwen3_kernels as qk; assert qk.__all__ and qk.layers.RMSNorm" + USE_QK
    assert str(variant / "qwen3_kernels") in python("-B", "-c", script, PYTHONPATH=variant)


def test_the_architectures(release):
    (variant,) = release.glob("build/*-cu130-*")
    archs = json.loads((variant / "metadata.json").read_text())["backend"]["archs"]
    assert set(archs) == {"8.0", "8.6", "8.9", "9.0+PTX", "9.0a", "10.0", "12.0"}
    listing = run(
        triton.knobs.nvidia.cuobjdump.path, "--list-elf", "--list-ptx", library_in(variant)
    )
    machine_code = {f"sm_{arch}.cubin" for arch in ("80", "86", "89", "90", "90a", "100", "120")}
    assert set(re.findall(r"sm_\w+\.\w+", listing)) == machine_code | {"sm_90.ptx"}


def test_no_path_of_the_build_machine_is_in_a_library(release):
    libraries = [library_in(variant).read_bytes() for variant in release.glob("build/torch*")]
    assert len(libraries) == 2
    for folder in (release, Path.home() / ".cache", Path(sys.prefix) / "lib"):
        assert not any(bytes(folder) in library for library in libraries), folder


@pytest.mark.parametrize("target", ["cpu", "cu130"])
def test_a_wheel(release, tmp_path, target):
    (wheel,) = release.glob(f"dist/*+{target}-cp39-abi3-manylinux_2_28_*.whl")
    install_and_use(wheel, tmp_path)


def test_a_git_url_with_pips_own_build_environment(tmp_path):
    repository = copy_checkout(tmp_path / "repository")
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *command, cwd=repository)
    install_and_use(f"git+file://{repository}", tmp_path / "site")


def test_the_sdist_built_on_the_oldest_torch_runs_on_the_newest(release, oldest_torch, tmp_path):
    (sdist,) = release.glob("dist/*.tar.gz")
    install_and_use(sdist, tmp_path, "--no-build-isolation", interpreter=oldest_torch)
    run_tests_against(tmp_path / "qwen3_kernels", "-m", "kernels_ci")


def test_the_release_runs_on_the_oldest_torch(release, oldest_torch):
    options = "-vv", "-n", "2", "-k", "not statistics and not tensor_parallel"
    output = run_tests_against(release / "build", *options, interpreter=oldest_torch)
    # What torch.compile makes of an operation differs most between releases.
    assert "PASSED tests/test_compile.py" in output


def test_a_cuda_12_torch_without_nvcc_is_told_what_to_install(oldest_torch, tmp_path):
    if shutil.which("nvcc"):
        pytest.skip("an nvcc is installed")
    configure = oldest_torch, "-m", "builder.configure", tmp_path
    result = attempt(
        *configure, cwd=copy_checkout(tmp_path), TORCH_CUDA_ARCH_LIST="9.0", CUDA_HOME=tmp_path
    )
    assert result.returncode == 1 and "Install a CUDA toolkit from 12.6" in result.stdout


@pytest.mark.parametrize(
    ("archs", "message"), [("Hopper", "must be like"), ("7.5", "need compute capability 8.0")]
)
def test_architectures_that_cannot_be_built(release, archs, message):
    configure = sys.executable, "-m", "builder.configure", release / ".cache" / "release" / "cuda"
    result = attempt(*configure, cwd=release, TORCH_CUDA_ARCH_LIST=archs)
    assert result.returncode == 1 and message in result.stdout
