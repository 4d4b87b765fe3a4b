"""Running the real tools on copies of the project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from builder import manifest

ROOT = manifest.ROOT
# Compilers and environments that outlive a run, as they take minutes to install.
CACHE = Path.home() / ".cache" / "qwen3-kernels"

# Runs the three operations with a package that is already loaded as `qk`.
USE_QK = """
import torch
x, weight = torch.randn(4, 64), torch.randn(64)
torch.testing.assert_close(qk.rmsnorm(x, weight), torch.rms_norm(x, (64,), weight, 1e-6))
torch.testing.assert_close(qk.gemm(x, x), x @ x.T)
assert torch.equal(qk.top_k_sampling_from_probs(x.abs(), 1), x.abs().argmax(-1))
print(qk.__file__)
"""


def attempt(*command, cwd=None, **variables):
    """Runs a command that cannot see this checkout, with these environment variables added."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LOCAL_KERNELS")}
    env = inherited | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command,
        cwd=cwd or "/",
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout[-6000:]
    return result.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def conda_environment(name, *packages):
    command = "install" if (CACHE / name / "conda-meta").exists() else "create"
    run("micromamba", command, "-y", "-p", CACHE / name, "-c", "conda-forge", *packages)
    return CACHE / name


def check_abi(folder):
    return attempt("kernel-builder", "check-abi", "--torch-stable-abi", manifest.STABLE_ABI, folder)


def copy_files(paths, folder):
    for path in paths:
        target = folder / path.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return folder


def copy_checkout(folder):
    names = run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]
    return copy_files([ROOT / name for name in names], folder)


def build_for_hopper(checkout):
    """With the release command's compilers. This variant holds every source, the CPU's too."""
    python("-c", "from builder import release; release.build_variant('cuda', '9.0')", cwd=checkout)
    (variant,) = checkout.glob("build/*")
    return variant


def library_in(variant):
    (library,) = Path(variant).glob("*.abi3.so")
    return library


def run_tests_against(variants, *arguments, interpreter=sys.executable):
    command = interpreter, "-m", "pytest", "-q", "-x", *arguments
    # Other work shares the cores, so idle threads must not spin.
    variables = {"LOCAL_KERNELS": f"{manifest.REPO_ID}={variants}", "OMP_WAIT_POLICY": "passive"}
    output = run(*command, cwd=ROOT, **variables)
    assert " passed" in output
    return output


def install_and_use(requirement, folder, *options, interpreter=sys.executable):
    """Installs into `folder` alone, and runs the three operations from there."""
    pip = interpreter, "-m", "pip", "install", "--no-deps", "--target", folder
    # Unlike --no-compile, the variable reaches the pip that installs torch for an isolated build.
    run(*pip, *options, requirement, TORCH_CUDA_ARCH_LIST="", PIP_COMPILE=0)
    assert not (folder / manifest.PACKAGE / manifest.PACKAGE).exists()
    assert "digest" not in (folder / manifest.PACKAGE / "metadata.json").read_text()
    assert str(folder) in run(
        interpreter, "-c", "import qwen3_kernels as qk" + USE_QK, PYTHONPATH=folder
    )
