"""The real clients, against a Hub on loopback that kernel-builder has uploaded the release to."""

import json
import sys
import threading
import urllib.request

import pytest

from builder.manifest import REPO_ID

from .hub import Hub
from .tools import USE_QK, attempt, install_and_use, python, run

GET_KERNEL = f"""
from kernels import get_kernel
qk = get_kernel({REPO_ID!r}, version=1, trust_remote_code=True)
"""


# The `kernels` command takes a CUDA build of torch to mean that there is a GPU.
KERNELS_COMMAND = """
import runpy, shutil, torch
if not torch.cuda.is_available():
    torch.version.cuda = None
runpy.run_path(shutil.which("kernels"), run_name="__main__")
"""


@pytest.fixture
def hub():
    with Hub(REPO_ID) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(hub, release, tmp_path):
    """The environment of a user with an empty cache."""
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": tmp_path / "home",
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_HUB_DISABLE_UPDATE_CHECK": 1,
        "HF_HUB_DISABLE_XET": 1,
    }
    run("kernel-builder", "fill-card", release, release / "build" / "CARD.md")
    run("kernel-builder", "upload", release, HF_TOKEN="a token for the loopback Hub", **variables)
    return variables


def test_what_is_uploaded(hub, client):
    card = hub.resolve("main")[1]["README.md"].decode()
    assert (
        f'get_kernel("{REPO_ID}", version=1' in card and "- `rmsnorm`" in card and "{{" not in card
    )
    files = hub.resolve("v1")[1]
    assert "benchmarks/benchmark.py" in files
    assert sum(name.endswith(".abi3.so") for name in files) == 2


def test_get_kernel_then_offline_from_the_cache(hub, client):
    """PyPI's torch is a CUDA build, so this is the CUDA variant, here on CPU tensors."""
    assert "-cu130-" in python("-c", GET_KERNEL + USE_QK, **client)
    requests = hub.requests
    python("-c", GET_KERNEL + USE_QK, HF_HUB_OFFLINE=1, **client)
    assert hub.requests == requests


def test_a_pinned_revision_outlives_a_later_upload(hub, client):
    pinned = hub.branches["v1"]
    hub.commit("v1", {})
    assert pinned in python(
        "-c", GET_KERNEL.replace("version=1", f"revision={pinned!r}") + USE_QK, **client
    )


def test_hf_download_and_loading_what_it_fetched(client, tmp_path):
    folder = tmp_path / "downloaded"
    run(
        "hf",
        "download",
        REPO_ID,
        "--repo-type",
        "kernel",
        "--revision",
        "v1",
        "--local-dir",
        folder,
        **client,
    )
    local = {"LOCAL_KERNELS": f"{REPO_ID}={folder}", "HF_HUB_OFFLINE": 1}
    assert str(folder) in python("-c", GET_KERNEL + USE_QK, **client, **local)


def test_plain_http(hub, client, release):
    (metadata,) = release.glob("build/*-cpu-*/metadata.json")
    url = f"{hub.url}/kernels/{REPO_ID}/resolve/v1/{metadata.relative_to(release)}"
    with urllib.request.urlopen(url) as response:
        assert json.load(response) == json.loads(metadata.read_text())


@pytest.mark.parametrize("target", ["cpu", "cu130"])
def test_the_pip_package_and_a_hub_build_in_one_process(client, release, tmp_path, target):
    (wheel,) = release.glob(f"dist/*+{target}-*.whl")
    install_and_use(wheel, tmp_path / "site")
    for order in (1, -1):
        script = (USE_QK + "\n").join(["import qwen3_kernels as qk", GET_KERNEL][::order]) + USE_QK
        files = python("-c", script, PYTHONPATH=tmp_path / "site", **client)
        assert str(tmp_path / "site") in files and str(tmp_path / "home") in files


def test_a_damaged_file_is_named(hub, client):
    files = hub.resolve("v1")[1]
    hub.commit(
        "v1", {name: data[:-9] if name.endswith(".so") else data for name, data in files.items()}
    )
    result = attempt(sys.executable, "-c", GET_KERNEL, **client)
    assert (
        result.returncode == 1 and "digest" in result.stdout.lower() and ".abi3.so" in result.stdout
    ), result.stdout


def test_no_matching_variant(hub, client):
    hub.commit(
        "v1",
        {name.replace("-cu130-", "-cu118-"): data for name, data in hub.resolve("v1")[1].items()},
    )
    result = attempt(sys.executable, "-c", GET_KERNEL, **client)
    assert (
        result.returncode == 1
        and "Cannot find a build variant" in result.stdout
        and "cu118" in result.stdout
    ), result.stdout


def test_kernels_benchmark(client, release):
    # For a Hub name, the command has no way to trust a publisher.
    arguments = "benchmark", release, "--iterations", "2", "--warmup", "1"
    output = python("-c", KERNELS_COMMAND, *arguments, **client)
    assert all(name in output for name in ("rmsnorm", "gemm", "top_50"))
