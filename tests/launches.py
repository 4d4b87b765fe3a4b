"""Which GPU kernels a call launches, and which ones this card and this build should give."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .package import qk

VARIANT = Path(qk.__file__).parent
CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else None

_ARCHS = json.loads((VARIANT / "metadata.json").read_text())["backend"].get("archs") or []
HOPPER: bool = CAPABILITY == (9, 0) and "9.0a" in _ARCHS


def kernel_events(function: Callable[[], object]) -> list[Any]:
    """The profiler's record of all that `function` runs on the GPU, copies included, in order."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.start)


def kernels_run(function: Callable[[], object]) -> list[str]:
    """Their demangled names."""
    return [event.name for event in kernel_events(function)]
