"""These need kernel-builder, nix, actionlint, micromamba and aarch64-linux-gnu-g++ on PATH."""

import sys

import pytest

from .tools import copy_checkout, python, run


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A checkout in which the release command has run."""
    folder = copy_checkout(tmp_path_factory.mktemp("release"))
    python("-m", "builder.release", cwd=folder)
    return folder


@pytest.fixture(scope="session")
def oldest_torch(tmp_path_factory):
    """A Python with the oldest torch that we support. PyPI's build of it is for CUDA 12."""
    folder = tmp_path_factory.mktemp("oldest")
    python("-m", "venv", folder)
    interpreter = folder / "bin" / "python"
    needed = [
        "torch==2.10.0",
        "kernels~=0.19.3",
        "transformers~=5.27.0",
        "hypothesis",
        "pytest",
        "scipy",
        "scikit-build-core",
    ]
    run(sys.executable, "-m", "pip", "--python", interpreter, "install", "--no-compile", *needed)
    return interpreter
