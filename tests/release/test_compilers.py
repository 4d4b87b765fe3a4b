"""Other compilers and processors that Nix builds for. Nothing built here is run."""

import sys

from .tools import ROOT, run


def compile_targets(folder, targets, *defines, **variables):
    settings = "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}", *defines
    run("cmake", "-S", ROOT / "builder", "-B", folder, "-G", "Ninja", *settings, **variables)
    run("cmake", "--build", folder, "--target", *targets, **variables)
    return list(folder.glob("CMakeFiles/*.dir/**/*.o"))


def test_cuda_12_6(tmp_path):
    toolkit = tmp_path / "cuda"
    packages = "cuda-version=12.6", "cuda-nvcc", "cuda-cudart-dev", "cuda-cccl", "gxx_linux-64=13"
    run("micromamba", "create", "-y", "-p", toolkit, "-c", "conda-forge", *packages)
    variables = {"CUDACXX": toolkit / "bin" / "nvcc", "TORCH_CUDA_ARCH_LIST": "8.0;9.0"}
    objects = compile_targets(tmp_path / "build", ["portable", "sm90"], **variables)
    assert {path.stem for path in objects} >= {
        path.name for path in ROOT.glob("kernel_src/**/*.cu")
    }


def test_aarch64(tmp_path):
    objects = compile_targets(
        tmp_path, ["binding"], "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", TORCH_CUDA_ARCH_LIST=""
    )
    assert objects and all("AArch64" in run("readelf", "-h", path) for path in objects)
