"""model.generate with our decode loop. transformers prepares the call and runs the prefill."""

import contextlib
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .._engine.decoder import Decoder
from .._engine.graph import capture
from .._engine.weights import Weights
from . import checks
from .inspector import uncompiled
from .reading import check_transformers, read_weights
from .refusal import refuse
from .sequences import Sequences


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """As `model.generate(*args, **kwargs)`, for a dense Qwen3 model.

    On a GPU each step after the prefill is one CUDA graph of this package's kernels. What that
    cannot do exactly raises NotImplementedError before any work.
    """
    check_transformers()
    model = uncompiled(model)
    weights = read_weights(model)
    _check_decoder_serves(model, weights)
    arguments = dict(inspect.signature(model.generate).bind(*args, **kwargs).arguments)
    options = arguments.pop("kwargs", {})
    # transformers hands neither of these to a custom loop.
    streamer, tokenizer = arguments.pop("streamer", None), options.pop("tokenizer", None)
    config, inputs = model._prepare_generation_config(arguments.get("generation_config"), **options)
    checks.check_arguments(arguments, config, inputs)
    generation = sys.modules["transformers.generation.utils"]

    if config.stop_strings is not None and tokenizer is not None:
        stop = generation.StopStringCriteria(tokenizer, config.stop_strings)
        others = arguments.get("stopping_criteria") or []
        arguments["stopping_criteria"] = generation.StoppingCriteriaList([*others, stop])
        options["stop_strings"] = None
    # The loop always has a cache, of fixed size between growths, whatever these two ask for.
    if not config.use_cache or config.cache_implementation is not None:
        options.update(use_cache=True, cache_implementation=None)

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        rules = logits_processor, stopping_criteria, generation_config
        on_gpu = model.device.type == "cuda"
        with torch.cuda.device(model.device) if on_gpu else contextlib.nullcontext():
            sequences = _run(model, input_ids, rules, model_kwargs, streamer)
        if not generation_config.return_dict_in_generate:
            return sequences.result()
        name = _cache_name(model_kwargs)
        return generation.GenerateDecoderOnlyOutput(
            sequences=sequences.result(),
            scores=sequences.scores,
            logits=sequences.logits,
            **{name: model_kwargs[name] if config.use_cache else None},
        )

    arguments["custom_generate"] = loop
    return model.generate(**arguments, **options)


def _check_decoder_serves(model: Any, weights: Weights) -> None:
    for layer in weights.layers:
        if layer.q_norm is None:
            refuse(f"the architecture {type(model).__name__}, only Qwen3ForCausalLM")
        if layer.down.bias is not None:
            refuse("a bias on down_proj")
        if len({part.bias is None for part in (layer.q, layer.k, layer.v)}) > 1:
            refuse("a bias on only some of q_proj, k_proj and v_proj")


def _cache_name(model_kwargs: dict[str, Any]) -> str:
    return next(name for name in checks.CACHE_NAMES if model_kwargs.get(name) is not None)


def _run(
    model: Any,
    prompt: Tensor,
    rules: tuple[Any, Any, Any],
    model_kwargs: dict[str, Any],
    streamer: Any,
) -> Sequences:
    mask = model_kwargs.get("attention_mask")
    starts = None if mask is None else checks.count_left_padding(mask).to(model.device)
    if streamer is not None:
        streamer.put(prompt.cpu())
    logits = (
        model._prefill(prompt, rules[2], model_kwargs).logits[:, -1].to(torch.float32, copy=True)
    )
    sequences = Sequences(prompt, logits, *rules)
    positions = (
        model_kwargs["position_ids"][:, -1].to(model.device, torch.int64).expand(len(prompt)) + 1
    )
    cache = model_kwargs[_cache_name(model_kwargs)]
    decoder = Decoder(model, cache, positions, starts, sequences.most_tokens - 1)

    def step() -> None:
        decoder.forward(sequences.tokens, logits)
        if not sequences.needs_host:
            sequences.choose(logits, decoder.steps)

    replay = step

    def advance() -> None:
        nonlocal replay
        if decoder.prepare() and logits.is_cuda:
            replay = capture(step)
        replay()

    # A GPU starts each step before the host has seen the last one's tokens, so it never idles. If
    # they end the text, that step is dropped.
    runs_ahead = logits.is_cuda and not decoder.rope_follows_length
    sequences.choose(logits, 0)
    steps = 0
    try:
        while True:
            sequences.send()
            if runs_ahead and steps + 1 < sequences.most_tokens:
                advance()
            tokens, is_over = sequences.receive()
            if streamer is not None:
                streamer.put(tokens)
            if is_over:
                break
            if not runs_ahead:
                advance()
            steps += 1
            if sequences.needs_host:
                sequences.choose(logits, decoder.steps)
    finally:
        decoder.publish(steps)
    if streamer is not None:
        streamer.end()
    return sequences
