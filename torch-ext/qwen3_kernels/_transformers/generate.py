"""model.generate on our engine. transformers prepares the call, and computes nothing."""

from collections.abc import Iterator
from typing import Any, Optional
from weakref import WeakKeyDictionary

from torch import Tensor

from .._engine import loop
from .._engine.cache import Dense
from .._engine.prefill import CHUNK_TOKENS
from .._engine.reuse import Shelf
from .._engine.weights import Weights
from . import checks
from .adapters import without_wrappers
from .prompts import read_prompts
from .reading import check_transformers, read_weights
from .rules import Extras, Scores, read_rules

_shelves: WeakKeyDictionary[Any, Shelf] = WeakKeyDictionary()  # of each model


def generate(
    model: Any,
    *args: Any,
    seeds: Any = None,
    output_logprobs: bool = False,
    presence_penalty: Optional[float] = None,
    frequency_penalty: Optional[float] = None,
    **kwargs: Any,
) -> Any:
    """As `model.generate(*args, **kwargs)`, for a Qwen3, Qwen3-MoE, Qwen2 or Llama model.

    With `seeds`, one integer for each returned row, a row depends only on its prompt, the settings
    and its seed. `output_logprobs` returns an object with `sequences` and `logprobs`. The penalties
    are OpenAI's, and default to the generation config's. What cannot be done exactly raises
    NotImplementedError before any work.
    """
    check_transformers()
    model = without_wrappers(model)
    weights, call = read_weights(model), checks.Call(model, args, kwargs)
    call.check_early()
    extras = Extras(
        seeds,
        bool(output_logprobs),
        checks.penalty("presence_penalty", presence_penalty, call),
        checks.penalty("frequency_penalty", frequency_penalty, call),
        list(call.named.get("logits_processor") or []),
        # transformers hands neither this nor the tokenizer to a custom loop.
        call.named.pop("streamer", None),
    )
    _make_stop_strings_a_criterion(call)
    has_cache = checks.cache_in(call.options) is not None
    is_detailed = call.setting("return_dict_in_generate")
    if call.setting("cache_implementation") and (has_cache or not is_detailed):
        call.options["cache_implementation"] = None
    _gather_settings(model, call)

    def run(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        call.check(generation_config, inputs)
        cache = checks.cache_in(inputs) if has_cache or is_detailed else None
        rules = logits_processor, stopping_criteria, generation_config
        shelf = _shelves.setdefault(model, Shelf())
        return _run(weights, shelf, input_ids, inputs, cache, extras, *rules)

    # The class's, since the model's own may be this function.
    return type(model).generate(model, **{**call.named, "custom_generate": run}, **call.options)


def _make_stop_strings_a_criterion(call: checks.Call) -> None:
    from transformers import StoppingCriteriaList, StopStringCriteria

    strings, tokenizer = call.setting("stop_strings"), call.options.get("tokenizer")
    if strings is not None and tokenizer is not None:
        others = call.named.get("stopping_criteria") or []
        stop = StopStringCriteria(tokenizer, strings)
        call.named["stopping_criteria"] = StoppingCriteriaList([*others, stop])
        call.options["stop_strings"] = None


def _gather_settings(model: Any, call: checks.Call) -> None:
    """Into a generation config, where that means the same. Without one, transformers spends longer
    than a short prefill in building a model config, to look for settings left in the model's."""
    from transformers import GenerationConfig

    config = GenerationConfig()
    names = call.options.keys() & vars(config).keys()
    misplaced = vars(model.config).keys() & config._get_default_generation_params().keys()
    if (
        call.named.get("generation_config") is None
        and misplaced <= {"use_cache"}
        and all(call.options[name] is not None for name in names)
    ):
        vars(config).update((name, call.options.pop(name)) for name in names)
        call.named["generation_config"] = config


def _run(
    weights: Weights,
    shelf: Shelf,
    ids: Tensor,
    inputs: dict[str, Any],
    cache: Any,
    extras: Extras,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
) -> Any:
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
        weights, prompts, rules, chunk_tokens, None if cache is None else extend_cache, shelf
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
