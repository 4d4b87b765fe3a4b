"""Our own build, in other folders, for another processor, and of sources that are wrong."""

import sys

import pytest

from .tools import ROOT, attempt, build_for_hopper, check_abi, copy_checkout, library_in, run

# Each symbol is past a limit: torch's stable ABI, its 2.10 edition, and Python 3.9's.
BREAKS_THE_ABI = """
namespace at { int get_num_threads(); }
extern "C" int torch_stream_native_handle(), PyType_GetName();
__attribute__((visibility("default"))) int break_the_abi() {
  return at::get_num_threads() + torch_stream_native_handle() + PyType_GetName();
}
"""


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("elsewhere") / "a" / "deeper one")


def test_a_second_build_in_another_folder_is_identical(hopper_variant, elsewhere):
    second = build_for_hopper(elsewhere)
    for path in (library_in(hopper_variant), hopper_variant / "metadata.json"):
        assert path.read_bytes() == (second / path.name).read_bytes(), path.name


def test_check_abi_rejects_a_library_that_breaks_the_abi(elsewhere):
    source = elsewhere / "torch-ext" / "torch_binding.cpp"
    original = source.read_text()
    source.write_text(original + BREAKS_THE_ABI)
    try:
        check = check_abi(build_for_hopper(elsewhere).parent)
    finally:
        source.write_text(original)
    assert check.returncode == 1
    for symbol in ("at::get_num_threads", "torch_stream_native_handle", "PyType_GetName"):
        assert symbol in check.stdout, check.stdout


def test_a_release_refuses_to_be_shadowed_by_nixs(tmp_path):
    (copy_checkout(tmp_path) / "result").mkdir()
    result = attempt(sys.executable, "-m", "builder.release", cwd=tmp_path)
    assert result.returncode == 1 and "Remove Nix's ./result" in result.stdout


def test_aarch64(tmp_path):
    """Nix also builds for it. Nothing built here is run."""
    settings = (
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        f"-DPython_EXECUTABLE={sys.executable}",
    )
    run("cmake", ROOT / "builder", "-B", tmp_path, "-GNinja", *settings, TORCH_CUDA_ARCH_LIST="")
    run("cmake", "--build", tmp_path, "--target", "binding")
    objects = list(tmp_path.glob("CMakeFiles/*.dir/**/*.o"))
    assert objects and all("AArch64" in run("readelf", "-h", path) for path in objects)


def test_the_example_shows_progress_and_a_log_only_on_failure():
    failed = attempt(ROOT / "run", "example", TORCH_CUDA_ARCH_LIST="Hopper")
    assert failed.returncode == 1 and "TORCH_CUDA_ARCH_LIST must be like" in failed.stdout
    lines = run(ROOT / "run", "example").splitlines()
    assert lines[2].startswith("==> Built torch-stable-abi") and len(lines) < 25, lines
