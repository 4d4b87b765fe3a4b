"""The package under test, loaded as users load it.

It is the build that LOCAL_KERNELS names; or else a variant on PYTHONPATH, which is how Nix passes
one; or else the build under ./build.
"""

import os
from pathlib import Path

import tomlkit
import torch
from kernels import get_kernel

ROOT = Path(__file__).resolve().parent.parent
GENERAL = tomlkit.parse((ROOT / "build.toml").read_text()).unwrap()["general"]
REPO_ID, VERSION = GENERAL["hub"]["repo-id"], GENERAL["version"]

_FOLDERS = map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))
_DEFAULT = next((path for path in _FOLDERS if (path / "_ops.py").exists()), ROOT / "build")
os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={_DEFAULT}")
BUILDS = Path(os.environ["LOCAL_KERNELS"].partition("=")[2])

# PyPI's torch asks for a CUDA build even where there is no GPU, and only a CPU one was built.
BACKEND = "cpu" if not torch.cuda.is_available() and any(BUILDS.glob("*-cpu-*")) else None

qk = get_kernel(REPO_ID, version=VERSION, backend=BACKEND, trust_remote_code=True)
