"""A model's task heads and poolers. They are small, often new, and then have to train."""

import re
from collections.abc import Iterator, Sequence

from torch import nn

from float8._compat import _torch
from float8._compat._torch import own_children

# These names mean a head wherever they stand.
_ANYWHERE = re.compile(r"(.+_)?(lm_heads?|classifier|pooler)")
# Attention has heads and scores too, but it lies inside a numbered block.
_OUTSIDE_BLOCKS = re.compile(r"(.+_)?heads?|cls|score|qa_outputs|logits_.+")
# These also name parts of a block, and so count only for a layer of the model itself.
_LAST_LAYERS = {"embed_out", "proj_out", "output"}
# transformers' classes that add a head to a body. One for conditional generation may also add a projector.
_TASK = re.compile(r"[a-zA-Z0-9_]For[A-Z]|Heads?Model$")


def output_heads(model: nn.Module) -> dict[int, str]:
    """Maps the id of each module that is a head, or lies inside one, to the head's name."""
    heads: dict[int, str] = {}
    for name, head in _heads_in(model, "", is_whole=True, is_in_block=False):
        for module in head.modules():
            heads.setdefault(id(module), name)
    return heads


def is_named_like_a_head(path: Sequence[str]) -> bool:
    """Tells a head by the parts of its name, for a checkpoint that has no model."""
    before_blocks = path[: next((index for index, part in enumerate(path) if part.isdigit()), len(path))]
    is_last_layer = len(path) == 1 and path[0] in _LAST_LAYERS
    return is_last_layer or any(map(_ANYWHERE.fullmatch, path)) or any(map(_OUTSIDE_BLOCKS.fullmatch, before_blocks))


def _heads_in(module: nn.Module, prefix: str, is_whole: bool, is_in_block: bool) -> Iterator[tuple[str, nn.Module]]:
    body = output_embeddings = None
    has_task = False
    if _is_of_transformers(module):
        is_whole, is_in_block = True, False
        output_embeddings = module.get_output_embeddings()  # type: ignore[operator]
        body = own_children(module).get(getattr(module, "base_model_prefix", ""))
        class_name = type(module).__name__
        has_task = body is not None or bool(_TASK.search(class_name) and any(map(_is_tower, module.children())))
        has_task &= "ConditionalGeneration" not in class_name
    for name, child in module.named_children():
        is_head = (
            _ANYWHERE.fullmatch(name)
            or (not is_in_block and _OUTSIDE_BLOCKS.fullmatch(name))
            or (is_whole and name in _LAST_LAYERS and not own_children(child))
            or (has_task and child is not body)
            or type(child).__module__.startswith("sentence_transformers.")  # It saves its own layers only densely.
        )
        if is_head and (name == "pooler" or not _is_tower(child)):
            yield prefix + name, child
        else:
            is_compiled_model = is_whole and name == _torch.COMPILED_CHILD
            yield from _heads_in(child, f"{prefix}{name}.", is_compiled_model, is_in_block or name.isdigit())
    if isinstance(output_embeddings, nn.Module):
        yield from ((prefix + name, each) for name, each in module.named_modules() if each is output_embeddings)


def _is_of_transformers(module: nn.Module) -> bool:
    return callable(getattr(type(module), "get_output_embeddings", None))


def _is_tower(module: nn.Module) -> bool:
    """Tells whether it holds a model of its own, or a list of blocks with attention."""
    if any(map(_is_of_transformers, module.modules())):
        return True
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    return any(re.search("Attention|Attn", type(part).__name__) for each in lists for part in each.modules())
