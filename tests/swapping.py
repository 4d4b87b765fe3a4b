"""Swapping the layers into a model, by the lines that docs/layers.md shows."""

import re
from collections import Counter

import torch

from .package import ROOT, qk


def swap(model, edit=lambda code: code):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "layers.md").read_text(), re.DOTALL)[
        1
    ]
    exec(edit(code), {"qk": qk, "model": model})
    return model


def on_every_module(code):
    assert "qk.layers.Replaceable(model)" in code
    return code.replace("qk.layers.Replaceable(model)", "model")


def run_counting_our_ops(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    names = (event.name.partition("::") for event in profile.events())
    return result, Counter(op for namespace, _, op in names if namespace == qk.ops.name)
