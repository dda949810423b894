"""What the serving formats can hold, but vLLM or SGLang do not support."""

import collections
from collections.abc import Collection, Iterator

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.scale_keys import is_weight, layer_of
from float8.checkpoint.formats.scales import Scheme, scheme_of
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import some
from float8.names.language_models import FUSED, ONE_EXPERT
from float8.recipe import WHOLE

SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}
_EXPERT_SCHEMES = {(scales.ROW, "dynamic"), (scales.TENSOR, "static"), ((128, 128), "dynamic"), (scales.MX, "dynamic")}
_LEAVE_DENSE = "Leave them dense with filter_fn (--exclude)"
# Each rule, with the way out.
_GROUPS = "its only groups are MXFP8's. Use granularity='row' or 'block'"
_MXFP8 = "it takes MXFP8 as compressed-tensors. Use that format"
_STATIC_BLOCKS = "it has no blocks with static activations. Use activations='dynamic'"
_EXPERTS = (
    "experts need rows or whole 128 x 128 blocks with dynamic activations, or one scale with static ones. "
    "Use the default recipe and compressed-tensors"
)
_STACKED = "it does not take these experts stacked. Save the model itself, as compressed-tensors"
_MAMBA_1 = f"its Mamba-1 layers are always dense. {_LEAVE_DENSE}"
_HEAD = f"only compressed-tensors gives it an fp8 head. {_LEAVE_DENSE}"
_MIXED = "it joins them into one layer. Give them all one recipe, or leave them all dense"
_PARTS = (
    f"it loads them as parts of one layer, which must be whole blocks. {_LEAVE_DENSE}, "
    "or use granularity='row' and compressed-tensors"
)
_WEIGHT_ONLY_BLOCKS = "its blocks and MXFP8 need dynamic activations. Use activations='dynamic', or granularity='row'"
_ONLY_IN = {_MXFP8: "vllm", _WEIGHT_ONLY_BLOCKS: "sglang"}  # the other rules hold for both


def broken_rules(
    entries: dict[str, Entry], servers: Collection[str], is_mxfp8: bool, is_compressed_tensors: bool
) -> list[str]:
    """Returns a message for each rule that is broken."""
    layers: dict[str, set[str]] = collections.defaultdict(set)
    for key, rule in (*_alone(entries, is_mxfp8, is_compressed_tensors), *_together(entries)):
        expert = ONE_EXPERT.fullmatch(key)
        layers[rule].add(expert["experts"] if expert else layer_of(key))
    messages = []
    for rule, names in layers.items():
        if refusing := [SERVERS[server] for server in servers if _ONLY_IN.get(rule, server) == server]:
            messages.append(f"{refusing[0]} does not support {some(sorted(names))}: {rule}")
    return messages


def names_in_sglang(key: str) -> list[str]:
    """Names the fused layer that a weight joins. Unless a group targets that, SGLang uses the group of `Linear`."""
    if expert := ONE_EXPERT.fullmatch(key):
        is_first = expert["index"] == "0"
        return [f"{expert['experts']}.0.{leaf}" for leaf in ("gate_proj", "up_proj", "down_proj") if is_first]
    parent, _, leaf = layer_of(key).rpartition(".")
    return [f"{parent}.{fused}" for leaves, fused in FUSED.items() if leaf == leaves[0]]


def _alone(entries: dict[str, Entry], is_mxfp8: bool, is_compressed_tensors: bool) -> Iterator[tuple[str, str]]:
    for key, entry in entries.items():
        if (scheme := scheme_of(entry)) is None:
            continue
        (rows, columns), is_stack = scheme.block, len(entry.shape) == 3
        parent, _, leaf = layer_of(key).rpartition(".")
        broken = {
            _GROUPS: rows == 1 and columns != WHOLE and not (is_mxfp8 and scheme.block == scales.MX),
            _MXFP8: is_mxfp8 and scheme.block == scales.MX and not is_compressed_tensors,
            _STATIC_BLOCKS: rows > 1 and scheme.activations == "static",
            _WEIGHT_ONLY_BLOCKS: scheme.activations == "none"
            and (rows > 1 or (is_mxfp8 and scheme.block == scales.MX)),
            _EXPERTS: (is_stack or ONE_EXPERT.fullmatch(key)) and scheme not in _EXPERT_SCHEMES,
            _STACKED: is_stack and not (is_weight(key) and is_compressed_tensors),
            _MAMBA_1: f"{parent}.dt_proj.weight" in entries and f"{parent}.x_proj.weight" in entries,
            _HEAD: leaf == "lm_head" and not is_compressed_tensors,
            _PARTS: rows > 1 and leaf == "in_proj" and any(size % rows for size in _mamba_2_parts(entries, parent)),
        }
        yield from ((key, rule) for rule, is_broken in broken.items() if is_broken)


def _mamba_2_parts(entries: dict[str, Entry], mixer: str) -> tuple[int, ...]:
    """Counts in_proj's outputs that are the gate, and those that are B. Only the layer's other weights tell."""
    convolution, output = entries.get(f"{mixer}.conv1d.weight"), entries.get(f"{mixer}.out_proj.weight")
    if convolution is None or output is None or f"{mixer}.dt_bias" not in entries:
        return ()
    return output.shape[-1], (convolution.shape[0] - output.shape[-1]) // 2


def _together(entries: dict[str, Entry]) -> Iterator[tuple[str, str]]:
    first_schemes: dict[str, Scheme | None] = {}  # of each layer's experts
    for key, entry in entries.items():
        scheme, expert = scheme_of(entry), ONE_EXPERT.fullmatch(key)
        if expert and first_schemes.setdefault(expert["experts"], scheme) != scheme:
            yield key, _MIXED
        parent, _, leaf = layer_of(key).rpartition(".")
        for leaves in (leaves for leaves in FUSED if leaf == leaves[0]):
            keys = [name for each in leaves if (name := f"{parent}.{each}.weight") in entries]
            if any(scheme_of(entries[name]) != scheme for name in keys):
                yield from ((name, _MIXED) for name in keys)
            elif scheme and any(entries[name].shape[0] % (scheme.block[0] or 1) for name in keys[:-1]):
                yield from ((name, _PARTS) for name in keys)
