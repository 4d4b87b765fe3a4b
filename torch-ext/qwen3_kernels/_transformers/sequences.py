"""Choosing each next token and telling when a sequence has ended, by transformers' rules."""

import math
from typing import Any, Optional

import torch
from torch import Tensor

from .._functional.sampling import draw_seeds, sample
from .modules import is_transformers

# In the order in which `sample` applies them, each with its attribute, which is also the keyword.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}


def _take_warpers(processors: list[Any]) -> dict[str, Any]:
    """Removes the last processors, as far as `sample` does the same, and returns its keywords."""
    filters = {}
    for name, keyword in reversed(_WARPERS.items()):
        if (
            processors
            and is_transformers(last := processors[-1], name)
            and getattr(last, "min_tokens_to_keep", 1) == 1
            and getattr(last, "filter_value", -math.inf) == -math.inf
        ):
            filters[keyword] = getattr(processors.pop(), keyword)
    return filters


class Sequences:
    """The batch as it grows. The usual rules run on the device, so the host need not keep up."""

    def __init__(
        self,
        prompt: Tensor,
        logits: Tensor,
        processors: list[Any],
        criteria: list[Any],
        config: Any,
    ) -> None:
        (batch, vocabulary), device = logits.shape, logits.device
        self._prompt = self._ids = prompt
        self._collected: list[list[int]] = []
        detailed = config.return_dict_in_generate
        self.scores: Optional[tuple[Tensor, ...]] = (
            () if detailed and config.output_scores else None
        )
        self.logits: Optional[tuple[Tensor, ...]] = (
            () if detailed and config.output_logits else None
        )

        self._processors = list(processors)
        if config.do_sample:
            self._filters = _take_warpers(self._processors) if self.scores is None else {}
            self._seeds = draw_seeds((batch,), device)
        else:
            self._filters = {"temperature": 0}
            self._seeds = torch.zeros(batch, dtype=torch.int64, device=device)
        self.needs_host = (
            bool(self._processors) or self.scores is not None or self.logits is not None
        )

        self.most_tokens = math.inf
        self._is_end = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self._criteria = []
        for criterion in criteria:
            if is_transformers(criterion, "MaxLengthCriteria"):
                self.most_tokens = min(
                    self.most_tokens, max(1, criterion.max_length - prompt.shape[1])
                )
            elif is_transformers(criterion, "EosTokenCriteria"):
                self._is_end |= torch.isin(
                    torch.arange(vocabulary, device=device), criterion.eos_token_id.to(device)
                )
            else:
                self._criteria.append(criterion)
        pads = config._pad_token_tensor is not None and any(
            hasattr(c, "eos_token_id") for c in criteria
        )
        self._pad = config._pad_token_tensor.to(device) if pads else None

        # One buffer for both, so that one copy brings them to the host.
        self._state = torch.zeros(batch * 9, dtype=torch.uint8, device=device)
        self._seen = torch.empty(
            batch * 9, dtype=torch.uint8, device="cpu", pin_memory=logits.is_cuda
        )
        self._arrived = torch.cuda.Event() if logits.is_cuda else None
        self.tokens, self._ended = self._unpack(self._state)

    def _unpack(self, state: Tensor) -> tuple[Tensor, Tensor]:
        split = 8 * len(self._prompt)
        return state[:split].view(torch.int64), state[split:].view(torch.bool)

    def choose(self, logits: Tensor, offsets: Any) -> None:
        """Sets `tokens`. Can be captured in a CUDA graph unless `needs_host`."""
        if self.needs_host:
            logits = self._process(logits)
        drawn: Any = sample(logits, seeds=self._seeds, offsets=offsets, **self._filters)
        torch.where(self._ended, drawn if self._pad is None else self._pad, drawn, out=self.tokens)
        self._ended |= self._is_end[self.tokens]

    def _process(self, logits: Tensor) -> Tensor:
        if self.logits is not None:
            self.logits += (logits.to(self._ids.device, copy=True),)
        scores = logits.to(self._ids.device, copy=True)
        for processor in self._processors:
            scores = processor(self._ids, scores)
        if self.scores is not None:
            self.scores += (scores,)
        return scores.to(logits.device)

    def send(self) -> None:
        """Applies the other stopping criteria to `tokens`, and starts their copy to the host."""
        if self._processors or self._criteria:
            # `receive` raises for a -1. Until then it must not be used as an index.
            self._ids = torch.cat(
                [self._ids, self.tokens.clamp(min=0).to(self._ids.device)[:, None]], 1
            )
        for criterion in self._criteria:
            self._ended |= torch.as_tensor(
                criterion(self._ids, self.scores), dtype=torch.bool, device=self._ended.device
            )
        self._seen.copy_(self._state, non_blocking=True)
        if self._arrived is not None:
            self._arrived.record()

    def receive(self) -> tuple[Tensor, bool]:
        """Waits for what `send` sent. Returns the tokens, and whether generation is over."""
        if self._arrived is not None:
            self._arrived.synchronize()
        tokens, ended = self._unpack(self._seen)
        ids = tokens.tolist()
        if -1 in ids:
            raise RuntimeError(
                f"sequence {ids.index(-1)} has no token to draw at step {len(self._collected)}: "
                "its scores hold NaN or +inf, or are all -inf"
            )
        self._collected.append(ids)
        return tokens.clone(), all(ended.tolist()) or len(self._collected) >= self.most_tokens

    def result(self) -> Tensor:
        new = torch.tensor(self._collected, dtype=torch.int64, device=self._prompt.device)
        return torch.cat([self._prompt, new.T], 1)
