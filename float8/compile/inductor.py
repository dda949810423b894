"""Has Inductor join the products of one x into one call of `ops.sibling_linears`.

Importing this registers one pattern, which matches no other operator.
"""

import operator
from typing import Any

from torch.fx import Node

from float8 import ops
from float8._compat import _torch

MOST_SIBLINGS = 4  # each count is a kernel of its own to compile, and a result made early takes memory for longer
_WEIGHTS, _OPTIONS = slice(1, 4), slice(4, None)  # the operator's three lists, and what follows them


def _is_plain_arithmetic(node: Node) -> bool:
    """Tells whether the node is plain arithmetic. Anything else might write a weight, or wait for one to arrive."""
    if isinstance(node.target, _torch.OpOverload):
        return node.target.namespace in ("aten", "prims", "float8") and not _torch.schema_of(node.target).is_mutable
    return node.op == "get_attr" or getattr(node.target, "__module__", None) == "_operator"


def _can_join(first: Any, later: Any) -> bool:
    alike = later.args[_OPTIONS] == first.args[_OPTIONS] and later.meta.get("custom") == first.meta.get("custom")
    fits = len(first.args[1]) + len(later.args[1]) <= MOST_SIBLINGS
    if not (alike and fits and all(operand < first for operand in later.all_input_nodes)):
        return False
    between = first.next
    while between is not later and _is_plain_arithmetic(between):
        between = between.next
    return between is later and all(user.target is operator.getitem for user in (*first.users, *later.users))


def _join_next_sibling(match: Any, x: Node, *_: Any) -> None:
    """Matches come last to first, so the next sibling has already taken in those after it."""
    first: Any = match.output_node()
    others = (user for user in x.users if user.target is ops.sibling_linears and user.args[0] is x and user > first)
    later: Any = min(others, default=None)
    if later is None or not _can_join(first, later):
        return
    for result in list(later.users):
        result.args = first, len(first.args[1]) + result.args[1]
    weights = ([*own, *added] for own, added in zip(first.args[_WEIGHTS], later.args[_WEIGHTS], strict=True))
    first.args = x, *weights, *first.args[_OPTIONS]
    first.meta["val"] = [*first.meta["val"], *later.meta["val"]]
    first.meta.pop("eager_input_vals", None)  # they describe the old arguments
    match.graph.erase_node(later)


if _torch.register_graph_pattern and _torch.CallFunctionVarArgs and _torch.pass_patterns:
    _calls = _torch.CallFunctionVarArgs(ops.sibling_linears)
    _torch.register_graph_pattern(_calls, pass_dict=_torch.pass_patterns[-1])(_join_next_sibling)
