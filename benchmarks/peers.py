"""The peers that are benchmarked only when installed. Each is None otherwise."""

import importlib
import importlib.util
import os
from typing import Any

# Its other RMSNorm needs the CuTe DSL.
os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")


def _optional(module: str) -> Any:
    installed = importlib.util.find_spec(module.partition(".")[0])
    return importlib.import_module(module) if installed else None


flashinfer = _optional("flashinfer")
liger = _optional("liger_kernel.ops.rms_norm")
humming = _optional("humming.layer")
