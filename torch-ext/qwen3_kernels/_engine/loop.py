"""Generation: a prefill, and then a step for each new token."""

from collections.abc import Iterator
from typing import Callable, Optional

import torch
from torch import Tensor

from .._functional.library import below_autograd
from .batch import Batch
from .blocks import Model, prepare_model
from .cache import Cache, Dense
from .prefill import Prefill, Prompts
from .recording import Recording
from .reuse import Reused, Shelf
from .rules import Chooser, Rules
from .step import Step, write_logits
from .texts import Texts
from .weights import Weights

# Recording a step takes milliseconds, so one is kept while this share of its rows is still there.
_LEAST_SHARE = 0.75


def generate(
    weights: Weights,
    prompts: Prompts,
    rules: Rules,
    chunk_tokens: int,
    take_cache: Optional[Callable[[Iterator[Dense]], None]],
    shelf: Shelf,
) -> Texts:
    """`take_cache` gets the new columns of each layer. It needs `rules.computes_ended_rows`."""
    model = prepare_model(weights)
    prefill = Prefill(model, prompts)
    lengths = [prefill.lengths[row] for row in prefill.distinct]
    device = model.embedding.device
    reused = shelf.take(device)
    cache = Cache(model, lengths, len(prefill.lengths), rules.most_tokens, reused)
    texts = Texts(rules)
    try:
        _Loop(model, prefill, cache, rules, chunk_tokens, reused).run(texts)
        if take_cache:
            attended = torch.nn.functional.pad(prompts.attended, (0, len(texts) - 1), value=True)
            take_cache(cache.unload(attended, prompts.past_columns))
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"generate ran out of memory at step {len(texts)}, when {cache.pages.tokens} tokens "
            f"had fitted in its cache. Pass fewer rows, or a lower max_new_tokens. {error}"
        ) from None
    finally:
        cache.clear()  # a traceback would keep it
    if cache.is_small and device.type == "cuda":
        shelf.leave(device, reused)
    return texts


class _Loop:
    def __init__(
        self,
        model: Model,
        prefill: Prefill,
        cache: Cache,
        rules: Rules,
        chunk_tokens: int,
        reused: Reused,
    ) -> None:
        self._model, self._cache, self._rules, self._reused = model, cache, rules, reused
        self._frequencies = reused.copy("frequencies", model.body.rope.frequencies)
        self._follow_length(prefill.highest_position)
        # It may wait for the GPU, so it comes before the prefill.
        rows, vocabulary = len(prefill.lengths), len(model.head.weights[0])
        self._chooser = Chooser(rules, vocabulary, reused)
        with below_autograd():
            hidden = prefill.run(cache, self._frequencies, chunk_tokens)
            self._logits = reused.empty("logits", self._frequencies, rows, vocabulary)
            write_logits(self._logits, model, hidden)
        positions = prefill.last_positions.tolist()
        self._highest_position = max(positions)
        self._batch = Batch(
            cache, prefill.lengths, positions, rules.seeds, rules.most_tokens, reused
        )
        self._step: Optional[Step] = None
        self._recording: Optional[Recording] = None

    def run(self, texts: Texts) -> None:
        # A GPU starts each step before the host has seen the last one's tokens, so it never idles.
        # What that step gives a row that has just ended is dropped.
        runs_ahead = self._logits.is_cuda
        drawn: tuple[Tensor, ...] = ()
        while True:
            texts.send(drawn or self._choose(texts), self._batch.slots)
            step = len(texts) + 1
            if runs_ahead and step < self._rules.most_tokens:
                drawn = self._advance(step, texts)
            texts.receive()
            if texts.is_over:
                return
            if not runs_ahead:
                drawn = self._advance(step, texts)

    def _choose(self, texts: Texts) -> tuple[Tensor, ...]:
        if self._chooser.needs_host:
            self._chooser.adjust_on_host(self._batch, self._logits, texts.ids)
        with below_autograd():
            return self._chooser.choose(self._batch, self._logits)

    def _advance(self, step: int, texts: Texts) -> tuple[Tensor, ...]:
        """Starts the step that reads each row's `step`-th new token. Unless the rules need the
        host, it draws the next too."""
        batch, rules = self._batch, self._rules
        if rules.pad is not None and rules.computes_ended_rows:
            if padded := [row for row, length in texts.ended.items() if length < step]:
                batch.tokens.index_fill_(0, batch.slots_of(padded), rules.pad)
        elif rules.pad is not None and len(batch.slots) + len(texts.ended) > len(rules.ids):
            batch.remove([row for row in batch.slots if row in texts.ended])
        self._follow_length(self._highest_position + step)
        with below_autograd():
            if batch.refit(step, _LEAST_SHARE if self._recording else 1):
                self._remake_step()
            return self._recording() if self._recording else self._launch_step()

    def _remake_step(self) -> None:
        self._recording = self._step = None
        self._logits = self._logits[: len(self._batch)]
        self._step = Step(self._model, self._cache, self._frequencies, len(self._batch))
        if self._logits.is_cuda:
            inputs = (
                self._step.inputs(),
                self._batch.tensors(),
                self._chooser.inputs(),
                self._logits,
            )
            self._recording = self._reused.recording(inputs, self._record)

    def _record(self) -> Optional[Recording]:
        assert self._step
        if not (self._model.is_read_in_place() and self._step.has_only_our_products()):
            return None
        return Recording(self._logits.device, self._launch_step, self._step.kernels)

    def _launch_step(self) -> tuple[Tensor, ...]:
        assert self._step
        self._chooser.note_inputs(self._batch)
        hidden = self._step.run(self._batch.inputs(self._model.embedding))
        write_logits(self._logits, self._model, hidden)
        return () if self._chooser.needs_host else self._chooser.choose(self._batch, self._logits)

    def _follow_length(self, highest_position: int) -> None:
        if frequencies_at := self._model.body.rope.frequencies_at:
            self._frequencies.copy_(frequencies_at(highest_position))
