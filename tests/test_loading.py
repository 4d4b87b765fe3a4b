"""Loading the build under test. tests/release covers wheels, the Hub and other torch releases."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernels import get_kernel

from .package import BUILDS, REPO_ID, ROOT, VERSION, qk


def test_the_same_build_twice_in_one_process(device, tmp_path):
    """As when it is both installed with pip and fetched from the Hub."""
    folder = shutil.copytree(Path(qk.__file__).parent, tmp_path / "second_copy")
    spec = importlib.util.spec_from_file_location("second_copy", folder / "__init__.py")
    second = sys.modules["second_copy"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(second)
    x = torch.randn(4, 4, device=device).half()
    assert torch.equal(second.gemm(second.rmsnorm(x, x[0]), x), qk.gemm(qk.rmsnorm(x, x[0]), x))


def test_it_loads_without_transformers():
    """As Nix loads each variant that it has built."""
    script = "import sys; sys.modules['transformers'] = None; import tests.package"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_cpu_only_build_given_cuda_tensors(cuda):
    if not any(BUILDS.glob("*-cpu-*")):
        pytest.skip("needs a CPU-only build beside the CUDA one")
    cpu_only = get_kernel(REPO_ID, version=VERSION, backend="cpu", trust_remote_code=True)
    x = torch.ones(8, 8, device=cuda).half()
    for call in (
        lambda: cpu_only.rmsnorm(x, x[0]),
        lambda: cpu_only.gemm(x, x),
        lambda: cpu_only.sample(x),
    ):
        with pytest.raises(RuntimeError, match=r"CPU-only.*TORCH_CUDA_ARCH_LIST"):
            call()


def test_a_gpu_that_the_build_has_no_code_for(cuda):
    script = "from tests.package import *; x = torch.empty(8, device='cuda'); qk.rmsnorm(x, x)"
    no_code = os.environ | {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=no_code, capture_output=True, text=True
    )
    assert "has no code for GPU 0" in result.stderr and "TORCH_CUDA_ARCH_LIST=" in result.stderr, (
        result.stderr
    )
