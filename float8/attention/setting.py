"""`set_attention`: which of a model's attention modules run in eight bits."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from float8._compat._torch import COMPILED_CHILD
from float8.attention import modules, processors
from float8.model.overrides import covers
from float8.model.pipelines import is_pipeline, is_worth_quantizing, models_of

_WAYS = processors, modules


def set_attention(model: Any, precision: Literal["fp8"] | None, *, exclude: Iterable[str] = ()) -> None:
    """Runs a model's attention through `float8.scaled_dot_product_attention`, or with None as it ran before.

    Each call replaces the one before it. The setting is never saved with the model.

    Args:
        model: a module, or a diffusers pipeline, of which it takes the denoisers and ControlNets.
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
            for way in _WAYS:
                way.turn_off(module)
    for module, way in chosen.items():
        way.turn_on(module)


def _parts_of(model: Any, precision: str | None) -> dict[str, nn.Module]:
    if not is_pipeline(model):
        return {"": model}
    # Text encoders see too few tokens to gain, whatever their size.
    return {name: each for name, each in models_of(model).items() if not precision or is_worth_quantizing(name, 0)}


def _choose(parts: dict[str, nn.Module], globs: list[str]) -> dict[nn.Module, Any]:
    """Returns the modules to change, each with the way to change it."""
    found, excluded, idle_globs, example = {}, set(), list(globs), ""
    for part_name, part in parts.items():
        for name, module in part.named_modules(remove_duplicate=False):
            if way := next((each for each in _WAYS if each.can_change(module)), None):
                found[module], example = way, name
                names = [name, name.replace(f"{COMPILED_CHILD}.", "")]
                names += [f"{part_name}.{each}" for each in names if part_name]
                if matching := [glob for glob in globs if any(covers(glob, each) for each in names)]:
                    excluded.add(module)
                    idle_globs = [glob for glob in idle_globs if glob not in matching]
    if not found:
        raise ValueError(
            "found no attention to change. It has to be torch's scaled_dot_product_attention: for transformers, call "
            "model.set_attn_implementation('sdpa'), and for diffusers, model.set_attention_backend('native')"
        )
    if idle_globs:
        raise ValueError(f"exclude has {idle_globs[0]!r}, which covers no attention module, such as {example!r}")
    if len(excluded) == len(found):
        raise ValueError("exclude leaves no attention to change. To turn it off, pass None")
    return {module: way for module, way in found.items() if module not in excluded}
