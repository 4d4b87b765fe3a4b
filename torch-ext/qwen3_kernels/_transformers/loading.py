"""Loading a checkpoint as a patched model, with its packed weights kept packed."""

import contextlib
import warnings
from typing import Any

from .patch import patch
from .reading import check_transformers


def from_pretrained(name_or_folder: Any, *, fp32_logits: bool = False, **kwargs: Any) -> Any:
    """As `patch(AutoModelForCausalLM.from_pretrained(name_or_folder, **kwargs))`.

    FP8, AWQ, GPTQ and compressed-tensors 4-bit weights stay packed, unless a `quantization_config`
    is passed. A tensor that the checkpoint lacks is an error.
    """
    check_transformers()
    from transformers import AutoModelForCausalLM

    from .quantizer import taking_packed_checkpoints

    is_ours = kwargs.get("quantization_config") is None
    # Given these, transformers tells us what it would only print.
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with taking_packed_checkpoints() if is_ours else contextlib.nullcontext():
        model, report = AutoModelForCausalLM.from_pretrained(name_or_folder, **kwargs | reporting)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint has no tensor {', '.join(missing[:4])}")
    if not kwargs.get("ignore_mismatched_sizes"):
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise ValueError(
                f"the checkpoint's {name} must be of shape {list(wanted)}, got {list(found)}"
            )
    try:
        patch(model, fp32_logits=fp32_logits)
    except NotImplementedError as error:
        warnings.warn(f"{error}, so this model runs in transformers", stacklevel=2)
    return (model, report) if kwargs.get("output_loading_info") else model
