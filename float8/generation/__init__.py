"""`generate`: transformers' generation, with each decoding step in a CUDA graph.

This file chooses the way, and needs no transformers until it is called. `loop.py` is the fast way.
"""

import weakref
from typing import Any

from torch import Tensor, nn

from float8._compat._transformers import OLDEST_TRANSFORMERS, has_transformers
from float8.generation.refusals import Unsupported, refuse_options, setting
from float8.kernels import attention  # noqa: F401  # The contract finds its operations in the registry.

_FIXED_CACHES = ("static", "sliding_window", "hybrid", "hybrid_chunked")
_last_ways: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


class _Generate:
    def __call__(self, model: Any, input_ids: Tensor | None = None, **options: Any) -> Any:
        """Takes the arguments of `model.generate`, and gives its results.

        On a CUDA GPU, greedy and sampled decoding run in a CUDA graph. Any other call goes to `model.generate`.
        """
        if not (isinstance(model, nn.Module) and hasattr(model, "generate")):
            raise TypeError(f"generate needs a transformers model that can generate, not a {type(model).__name__}")
        if input_ids is not None:
            options["input_ids"] = input_ids
        try:
            if not has_transformers(OLDEST_TRANSFORMERS):
                raise Unsupported(f"transformers is older than {OLDEST_TRANSFORMERS}")
            refuse_options(model, options)
            result, _last_ways[model] = _take_fast_way(model, dict(options))
            return result
        except Unsupported as reason:
            _last_ways[model] = f"model.generate, because {reason}"
        return _generate(model, options)

    def explain(self, model: nn.Module) -> str:
        """Says which way the last call on this model took, and why."""
        if model not in _last_ways:
            raise ValueError("float8.generate has not been called on this model")
        return _last_ways[model]

    def cache_clear(self) -> None:
        """Frees the CUDA graphs, and the memory for keys and values, that are kept between calls."""
        from float8.generation.decoder import KEPT

        KEPT.clear()


generate = _Generate()


def _generate(model: Any, options: dict[str, Any]) -> Any:
    """Passes the tokens by name only to PEFT's wrappers, some of which take nothing else."""
    if "input_ids" in options and not hasattr(type(model), "active_peft_config"):
        return model.generate(options.pop("input_ids"), **options)
    return model.generate(**options)


def _take_fast_way(model: Any, options: dict[str, Any]) -> tuple[Any, str]:
    """Has transformers check and prepare everything, and takes over only its loop. Unsupported leaves no trace."""
    from transformers import StoppingCriteriaList, StopStringCriteria

    from float8.generation.loop import Loop

    # transformers hands neither a streamer nor a tokenizer to a loop that is not its own.
    has_own_cache = any(options.get(name) is not None for name in ("past_key_values", "cache"))
    loop = Loop(options.pop("streamer", None), has_own_cache)
    if (stop_strings := setting(model, options, "stop_strings")) is not None:
        if options.get("tokenizer") is None:
            raise Unsupported("stop strings need a tokenizer")
        criteria = [*(options.get("stopping_criteria") or ())]
        if not any(type(each) is StopStringCriteria for each in criteria):  # The user's own takes its place.
            criteria.append(StopStringCriteria(options["tokenizer"], stop_strings))
        options |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
    if setting(model, options, "cache_implementation") in _FIXED_CACHES and not has_own_cache:
        options["cache_implementation"] = "dynamic"  # Only the prompt goes through it.
    result = _generate(model, options | {"custom_generate": loop})
    if loop.refusal:
        raise Unsupported(loop.refusal)
    return result, loop.way
