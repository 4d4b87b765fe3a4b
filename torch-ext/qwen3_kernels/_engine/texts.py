"""What the rows have generated, as the host learns it."""

from array import array

import torch
from torch import Tensor

from .rules import Rules


class Texts:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._rows = rules, len(rules.ids)
        self.ids = rules.ids  # it grows only if a processor or a criterion reads it
        self._is_read = bool(rules.criteria) or any(callable(rule) for rule in rules.adjustments)
        self.ended: dict[int, int] = {}  # each such row's number of new tokens
        self._tokens, self._logprobs = array("q"), array("f")  # step by step
        is_cuda = rules.seeds.is_cuda
        self._arrived = torch.cuda.Event() if is_cuda else None
        self._inboxes = [
            torch.empty(self._rows, dtype=dtype, device="cpu", pin_memory=is_cuda)
            for dtype in (torch.int64, torch.float32)[: 1 + rules.with_logprobs]
        ]
        self._slots: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._tokens) // self._rows

    @property
    def is_over(self) -> bool:
        return len(self.ended) == self._rows or len(self) >= self._rules.most_tokens

    def send(self, drawn: tuple[Tensor, ...], slots: dict[int, int]) -> None:
        """Starts to copy a step's tokens and any log-probabilities, which rows have at `slots`."""
        self._slots = slots.copy()
        for inbox, values in zip(self._inboxes, drawn):
            inbox[: values.shape[0]].copy_(values, non_blocking=True)
        if self._arrived:
            self._arrived.record(torch.cuda.current_stream(self._rules.seeds.device))

    def receive(self) -> None:
        """Waits for what was sent, and applies the rules to it."""
        if self._arrived:
            self._arrived.synchronize()
        rules, step = self._rules, len(self)
        drawn, *logprobs = (inbox.tolist() for inbox in self._inboxes)
        tokens, kept = [rules.pad or 0] * self._rows, [0.0] * self._rows
        for row, slot in self._slots.items():
            has_ended = row in self.ended
            if has_ended and rules.pad is not None:
                continue
            token = tokens[row] = drawn[slot]
            if token < 0:
                raise RuntimeError(
                    f"sequence {row} has no token to draw at step {step}: "
                    "its scores hold NaN or +inf, or are all -inf"
                )
            if logprobs and not has_ended:
                kept[row] = logprobs[0][slot]
            if token in rules.end_tokens:
                self.ended.setdefault(row, step + 1)
        self._tokens.extend(tokens)
        if logprobs:
            self._logprobs.extend(kept)
        if self._is_read or rules.on_tokens:
            self._show(torch.tensor(tokens, dtype=torch.int64, device="cpu"))

    def _show(self, tokens: Tensor) -> None:
        if self._rules.on_tokens:
            self._rules.on_tokens(tokens.clone())
        if self._is_read:
            column = tokens[:, None].to(self.ids.device, non_blocking=True)
            self.ids = torch.cat([self.ids, column], 1)
        for stops in [criterion(self.ids) for criterion in self._rules.criteria]:
            for row in torch.as_tensor(stops).cpu().expand(self._rows).nonzero()[:, 0].tolist():
                self.ended.setdefault(row, len(self))

    def sequences(self) -> Tensor:
        return torch.cat([self._rules.ids, self._by_row(self._tokens, torch.int64)], 1)

    def logprobs(self) -> Tensor:
        return self._by_row(self._logprobs, torch.float32)

    def _by_row(self, values: array, dtype: torch.dtype) -> Tensor:
        by_step = torch.frombuffer(values, dtype=dtype).view(-1, self._rows)
        return by_step.T.to(
            self._rules.ids.device, copy=True, memory_format=torch.contiguous_format
        )
