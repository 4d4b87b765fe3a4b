"""What generate returns. This module imports transformers, so import it only when needed."""

import dataclasses
from typing import Any, Optional

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from .checks import CACHE_NAMES
from .rules import Scores

_CACHE_FIELD = next(
    field.name
    for field in dataclasses.fields(GenerateDecoderOnlyOutput)
    if field.name in CACHE_NAMES
)


@dataclasses.dataclass
class GenerateOutputWithLogprobs(GenerateDecoderOnlyOutput):
    logprobs: Optional[Tensor] = None


def make_output(sequences: Tensor, logprobs: Optional[Tensor], scores: Scores, cache: Any) -> Any:
    fields = {
        "sequences": sequences,
        "scores": scores.processed,
        "logits": scores.raw,
        _CACHE_FIELD: cache,
    }
    if logprobs is None:
        return GenerateDecoderOnlyOutput(**fields)
    return GenerateOutputWithLogprobs(**fields, logprobs=logprobs)
