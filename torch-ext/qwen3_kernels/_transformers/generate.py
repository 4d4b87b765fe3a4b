"""model.generate on our engine. transformers prepares the call, and computes nothing."""

import inspect
from collections.abc import Iterator
from typing import Any, Optional

from torch import Tensor

from .._engine import loop
from .._engine.cache import Dense
from .._engine.prefill import CHUNK_TOKENS
from .._engine.weights import Weights
from . import checks
from .inspector import uncompiled
from .prompts import read_prompts
from .reading import check_transformers, read_weights
from .rules import Extras, Scores, read_rules


def generate(
    model: Any,
    *args: Any,
    seeds: Any = None,
    output_logprobs: bool = False,
    presence_penalty: Optional[float] = None,
    frequency_penalty: Optional[float] = None,
    **kwargs: Any,
) -> Any:
    """As `model.generate(*args, **kwargs)`, for a dense Qwen3, Qwen2 or Llama model.

    With `seeds`, one integer for each returned row, a row depends only on its prompt, the settings
    and its seed. `output_logprobs` returns an object with `sequences` and `logprobs`. The penalties
    are OpenAI's, and default to the generation config's. What cannot be done exactly raises
    NotImplementedError before any work.
    """
    check_transformers()
    from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

    model = uncompiled(model)
    weights = read_weights(model)
    _, *given = (
        inspect.signature(GenerationMixin.generate).bind(model, *args, **kwargs).arguments.items()
    )
    arguments = dict(given)
    options = arguments.pop("kwargs", {})
    config, inputs = checks.check_arguments(model, arguments, options)
    extras = Extras(
        seeds,
        bool(output_logprobs),
        checks.penalty("presence_penalty", presence_penalty, config),
        checks.penalty("frequency_penalty", frequency_penalty, config),
        list(arguments.get("logits_processor") or []),
        # transformers hands neither this nor the tokenizer to a custom loop.
        arguments.pop("streamer", None),
    )
    tokenizer = options.pop("tokenizer", None)
    if config.stop_strings is not None and tokenizer is not None:
        stop = StopStringCriteria(tokenizer, config.stop_strings)
        others = arguments.get("stopping_criteria") or []
        arguments["stopping_criteria"] = StoppingCriteriaList([*others, stop])
        options["stop_strings"] = None
    has_cache = _cache_in(inputs) is not None
    gives_cache = has_cache or bool(config.return_dict_in_generate and config.use_cache)
    if config.cache_implementation is not None and (has_cache or not gives_cache):
        options["cache_implementation"] = None

    def run(model: Any, input_ids: Tensor, **prepared: Any) -> Any:
        return _run(weights, input_ids, extras, gives_cache, **prepared)

    arguments["custom_generate"] = run
    # The class's, since the model's own may be this function.
    return type(model).generate(model, **arguments, **options)


def _cache_in(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in checks.CACHE_NAMES if inputs.get(name) is not None), None)


def _run(
    weights: Weights,
    ids: Tensor,
    extras: Extras,
    gives_cache: bool,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Any:
    config, cache = generation_config, _cache_in(inputs) if gives_cache else None
    prompts = read_prompts(weights, ids, inputs, cache, config)
    scores = Scores(config)
    rules = read_rules(
        weights, ids, prompts, logits_processor, stopping_criteria, config, extras, scores
    )
    if cache is not None:  # it has a column for every step of every row
        rules = rules._replace(computes_ended_rows=True)
    chunk_tokens = min(CHUNK_TOKENS, (config.prefill_chunk_size or CHUNK_TOKENS) * len(ids))

    def extend_cache(layers: Iterator[Dense]) -> None:
        for index, (keys, values) in enumerate(layers):
            cache.update(keys, values, index)

    if extras.streamer is not None:
        extras.streamer.put(ids.cpu())
    texts = loop.generate(
        weights, prompts, rules, chunk_tokens, None if cache is None else extend_cache
    )
    if extras.streamer is not None:
        extras.streamer.end()
    if not config.return_dict_in_generate and not extras.with_logprobs:
        return texts.sequences()
    from .outputs import make_output

    return make_output(
        texts.sequences(),
        texts.logprobs() if extras.with_logprobs else None,
        scores,
        cache if config.return_dict_in_generate else None,
    )
