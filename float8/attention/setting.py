"""`set_attention`: which of a model's attention modules run in eight bits."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from float8._compat._torch import COMPILED_CHILD
from float8.attention import diffusers, transformers
from float8.model.overrides import covers
from float8.model.pipelines import is_pipeline, is_worth_quantizing, models_of

_LIBRARIES = diffusers, transformers


def set_attention(model: Any, precision: Literal["fp8"] | None, *, exclude: Iterable[str] = ()) -> None:
    """Runs a model's attention through `float8.scaled_dot_product_attention`, or with None as it ran before.

    Each call replaces the one before it. The setting is never saved with the model.

    Args:
        model: a model of diffusers or transformers, or a pipeline, of which it takes the denoisers and ControlNets.
        exclude: globs on the names of modules whose attention stays as it is, such as "blocks.0".
    """
    if precision not in ("fp8", None):
        raise ValueError(f"the precision of attention must be 'fp8' or None, not {precision!r}")
    if not isinstance(model, nn.Module) and not is_pipeline(model):
        raise TypeError(f"set_attention takes a model or a pipeline, not a {type(model).__name__}")
    globs = list(exclude)
    if isinstance(exclude, str) or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"exclude must be a list of globs, not {exclude!r}")
    parts = _parts_of(model, precision)
    chosen = _choose(parts, globs) if precision else {}
    for part in parts.values():
        for module in part.modules():
            for library in _LIBRARIES:
                library.turn_off(module)
    for module, library in chosen.items():
        library.turn_on(module)


def _parts_of(model: Any, precision: str | None) -> dict[str, nn.Module]:
    if not is_pipeline(model):
        return {"": model}
    # Text encoders see too few tokens to gain, whatever their size.
    return {name: each for name, each in models_of(model).items() if not precision or is_worth_quantizing(name, 0)}


def _choose(parts: dict[str, nn.Module], globs: list[str]) -> dict[nn.Module, Any]:
    """Returns the modules to change, each with its library."""
    found, excluded, idle_globs, example = {}, set(), list(globs), ""
    for part_name, part in parts.items():
        for name, module in part.named_modules(remove_duplicate=False):
            if library := next((each for each in _LIBRARIES if each.can_change(module)), None):
                found[module], example = library, name
                names = [name, name.replace(f"{COMPILED_CHILD}.", "")]
                names += [f"{part_name}.{each}" for each in names if part_name]
                if matching := [glob for glob in globs if any(covers(glob, each) for each in names)]:
                    excluded.add(module)
                    idle_globs = [glob for glob in idle_globs if glob not in matching]
    if not found:
        raise ValueError(
            "found no attention to change. It has to be torch's scaled_dot_product_attention: for transformers, call "
            "model.set_attn_implementation('sdpa'), and for diffusers, model.set_attention_backend('native'). In a "
            "model of your own, call float8.scaled_dot_product_attention"
        )
    if idle_globs:
        raise ValueError(f"exclude has {idle_globs[0]!r}, which covers no attention module, such as {example!r}")
    if len(excluded) == len(found):
        raise ValueError("exclude leaves no attention to change. To turn it off, pass None")
    return {module: library for module, library in found.items() if module not in excluded}
