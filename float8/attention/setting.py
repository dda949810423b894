"""`set_attention`: which of a model's attention modules run in eight bits."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from float8._compat._torch import COMPILED_CHILD
from float8.attention.finding import calls_torch_attention
from float8.attention.modules import is_on, turn_off, turn_on
from float8.model.overrides import covers
from float8.model.pipelines import is_pipeline, is_worth_quantizing, models_of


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
    chosen = _choose(_attention_names(model), globs) if precision else []
    for part in models_of(model).values() if is_pipeline(model) else [model]:
        for module in part.modules():
            turn_off(module)
    for module in chosen:
        turn_on(module)


def _attention_names(model: Any) -> dict[nn.Module, list[str]]:
    """Returns the modules that call torch's attention, each with all the names by which a glob may cover it."""
    parts = {"": model}
    if is_pipeline(model):  # Text encoders see too few tokens to gain, whatever their size.
        parts = {f"{name}.": each for name, each in models_of(model).items() if is_worth_quantizing(name, 0)}
    found: dict[nn.Module, list[str]] = {}
    for prefix, part in parts.items():
        for name, module in part.named_modules(remove_duplicate=False):
            if calls_torch_attention(module):
                uncompiled = ".".join(each for each in name.split(".") if each != COMPILED_CHILD)
                found.setdefault(module, []).extend([uncompiled, name, prefix + uncompiled, prefix + name])
    return found


def _choose(names: dict[nn.Module, list[str]], globs: list[str]) -> list[nn.Module]:
    if not names:
        raise ValueError(
            "found no attention to change. It has to be torch's scaled_dot_product_attention: for transformers, call "
            "model.set_attn_implementation('sdpa'), and for diffusers, model.set_attention_backend('native')"
        )
    excluded = set()
    for glob in globs:
        covered = {module for module in names if any(covers(glob, name) for name in names[module])}
        if not covered:
            example = list(names.values())[-1][0]
            raise ValueError(f"exclude has {glob!r}, which covers no attention module, such as {example!r}")
        excluded |= covered
    chosen = [module for module in names if module not in excluded]
    if not chosen:
        raise ValueError("exclude leaves no attention to change. To turn it off, pass None")
    for module in chosen:
        _check_changeable(module, names, excluded)
    return chosen


def _check_changeable(module: nn.Module, names: dict[nn.Module, list[str]], excluded: set[nn.Module]) -> None:
    label = names[module][0] or "the model"
    if any(name.endswith(COMPILED_CHILD) for name in names[module]) and not is_on(module):
        raise ValueError(
            f"torch.compile has wrapped {label} itself, and would go on calling it as it is now. "
            "Call set_attention first, or compile with the module's own compile()"
        )
    for inner in module.modules():
        if inner in excluded:
            raise ValueError(
                f"cannot exclude {names[inner][0]} alone, since it runs within {label}, which attends too. "
                "Call set_attention on the modules that are to change"
            )
