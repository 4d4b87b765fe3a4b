"""These need kernel-builder, nix, actionlint, micromamba and aarch64-linux-gnu-g++ on PATH."""

import shutil

import pytest

from .tools import CACHE, ROOT, build_for_hopper, copy_checkout, python


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `-n 2 --dist loadgroup`, one worker makes each costly fixture, for all that use it."""
    for item in items:
        uses_release = {"checkout", "elsewhere", "oldest_torch"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("release" if uses_release else item.path.stem))


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="session")
def hopper_variant(checkout, tmp_path_factory):
    return shutil.copytree(build_for_hopper(checkout), tmp_path_factory.mktemp("hopper") / "copy")


@pytest.fixture(scope="session")
def release(checkout, hopper_variant):
    """A checkout in which the release command has run. It reuses most of Hopper's objects."""
    python("-m", "builder.release", cwd=checkout)
    return checkout


@pytest.fixture(scope="session")
def oldest_torch():
    """A Python with the oldest torch that we support. PyPI's build of it is for CUDA 12."""
    interpreter = CACHE / "torch-2.10" / "bin" / "python"
    python("-m", "venv", interpreter.parent.parent)
    needed = "torch==2.10.0", "--group", f"{ROOT / 'pyproject.toml'}:test"
    python("-m", "pip", "--python", interpreter, "install", "--no-compile", *needed)
    return interpreter
