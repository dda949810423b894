"""Makes a compiled function as cheap to enter with fp8 weights as with dense ones.

For each tensor subclass among a graph's inputs, every call runs two guards and an unwrapping, all in Python. With
hundreds of weights that takes longer than a step of decoding. So a finished graph is edited: it takes each weight's
data and scales as plain inputs and assembles the weight inside, where AOTAutograd traces it away, and one guard checks
all the weights' descriptions. Each call still finds all of these through the weight, so it never reads an old one.
"""

import contextlib
import dataclasses
import functools
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils.weak import TensorWeakRef

from float8._compat._torch import (
    AttrSource,
    GraphArg,
    SubclassAttrListSource,
    add_python_guard,
    dynamo_thread_state,
    is_fake,
    tree_leaves,
)
from float8.recipe import Recipe
from float8.tensor.base import Float8Tensor, Layout, wrap
from float8.tensor.wrapper import FINGERPRINT, Wrapper

Source = Any  # Dynamo's path to a value, such as L['self']._parameters['weight']


def edit_graph_after_tracing() -> None:
    """Has the graph that Dynamo is tracing edited, if there is one. An exported graph keeps its signature."""
    with contextlib.suppress(AttributeError):
        tracer = dynamo_thread_state.current_tx
        output = tracer.output
        if not tracer.export and _unwrap_weights not in output.register_finalizer_fns:
            output.add_graph_finalizer(_unwrap_weights)
            output.add_cleanup_hook(functools.partial(_forget_weights, output))


def _forget_weights(output: Any) -> None:
    """Drops the compiler's weak references to weights, which would stop `swap_tensors` from moving them.

    Dynamo drops its own only after its last attempt at a frame, and only for the backends that it knows.
    """
    context = output.tracing_context
    arguments = [node.meta["grapharg"] for node in output.placeholders if "grapharg" in node.meta]
    needed_by_backend = {id(argument.example) for argument in arguments} if output.should_exit else set()
    describer = context.fake_mode.fake_tensor_converter.meta_converter.describer
    for table in (context.tensor_to_context, describer.lookup_tensor):
        for tensor in list(table):
            if isinstance(tensor, Float8Tensor) and not is_fake(tensor) and id(tensor) not in needed_by_backend:
                del table[tensor]
    # Guards lie in cycles, which outlive a long compilation. Without its reference, a guard looks the weight up.
    for guard in output.guards:
        options = getattr(guard.create_fn, "keywords", {})
        if isinstance(reference := options.get("value"), TensorWeakRef) and isinstance(reference(), Float8Tensor):
            del options["value"]


def assemble(
    qdata: Tensor,
    scale: Tensor,
    input_scale: Tensor | None = None,
    *,
    fingerprint: str,
    recipe: tuple,
    strides: tuple,
    **layout: Any,
) -> Float8Tensor:
    """Builds a weight inside a graph. Graphs are cached by their text, so options and the fingerprint are literals."""
    return wrap(qdata, scale, input_scale, Layout(Recipe(*recipe), **layout), strides=strides)


def _unwrap_weights(module: GraphModule) -> None:
    """Has the graph take each weight's plain tensors. Each step leaves it right, so another Dynamo costs only speed."""
    if not all((AttrSource, GraphArg, SubclassAttrListSource, add_python_guard)):
        return
    with contextlib.suppress(AttributeError, KeyError):
        inputs = {node.meta["grapharg"].source: node for node in module.graph.find_nodes(op="placeholder")}
        weights = {source: node.meta["grapharg"].example for source, node in inputs.items() if _can_unwrap(node)}
        for source in weights:
            _replace_input(inputs[source], inputs)
        if weights:
            _replace_guards(weights)
    module.recompile()


def _can_unwrap(node: Node) -> bool:
    weight = node.meta.get("example_value")
    if not isinstance(weight, Float8Tensor) or weight.requires_grad:
        return False
    return not (free_symbols([weight, *weight._inner_tensors()]) or _escapes(node))


def _escapes(node: Node) -> bool:
    """Tells whether the graph returns the weight or a view of it. That has to stay tied to the caller's own object."""

    def may_be_view(user: Node) -> bool:
        return any(isinstance(result, Wrapper) for result in tree_leaves(user.meta.get("example_value")))

    return any(user.op == "output" or (may_be_view(user) and _escapes(user)) for user in node.users)


def _replace_guards(weights: dict[Source, Float8Tensor]) -> None:
    replaced, conditions = set(), []
    for source, weight in weights.items():
        replaced |= {(source, "TENSOR_SUBCLASS_METADATA_MATCH"), (SubclassAttrListSource(source), "EQUALS_MATCH")}
        replaced |= {(AttrSource(source, name), "TENSOR_MATCH") for name in weight.__tensor_flatten__()[0]}
        conditions.append(f"{source.name}._description == {weight._description!r}")
    guards = dynamo_thread_state.current_tx.output.guards
    guards.add(source.make_guard(functools.partial(_guard_descriptions, conditions=conditions)))
    guards.inner -= [guard for guard in guards if (guard.originating_source, guard.create_fn_name()) in replaced]


def _guard_descriptions(builder: Any, guard: Any, conditions: list[str]) -> None:
    add_python_guard(builder, conditions, conditions)


def _replace_input(node: Node, inputs: dict[Source, Node]) -> None:
    graph, argument, weight = node.graph, node.meta["grapharg"], node.meta["example_value"]
    parts = []
    for name in argument.example.__tensor_flatten__()[0]:
        source, fake = AttrSource(argument.source, name), getattr(weight, name)
        if source not in inputs:
            meta = {
                "grapharg": GraphArg(source, getattr(argument.example, name), False, fake),
                "example_value": fake,
                "tensor_dict": dict(node.meta["tensor_dict"]),  # says whether CUDA graphs must copy it
            }
            with graph.inserting_before(node):
                inputs[source] = graph.placeholder(node.name + name, Tensor)
            inputs[source].meta.update(meta)
        parts.append(inputs[source])

    layout = weight._layout._asdict() | {"recipe": dataclasses.astuple(weight._layout.recipe)}
    with graph.inserting_before(min(node.users)):
        assembled = graph.call_function(
            assemble, tuple(parts), {"fingerprint": FINGERPRINT, "strides": weight.stride(), **layout}
        )
    # AOTAutograd caches no graph that calls a function of ours, unless the call comes with a hash.
    assembled.meta |= {"example_value": weight, "is_wrapped": True, "user_cache_hash": FINGERPRINT}
    node.replace_all_uses_with(assembled)
    graph.erase_node(node)
    node.meta.clear()  # Dynamo frees only what live nodes hold, and a weak reference to a weight stops `model.to`
