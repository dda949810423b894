"""Reads a pickle as data. Nothing that it names is imported or called, so it matters not what is installed."""

import pickletools
from dataclasses import dataclass
from typing import Any

from float8.model.metadata import MAX_NESTING


@dataclass(eq=False, repr=False)
class Node:
    """A global that the pickle names, or, if there are `args`, the object that calling it would have made."""

    name: str
    args: Any = None  # a tuple
    state: Any = None

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]

    def __repr__(self) -> str:
        return f"<{self.name}>"


STORAGE = "storage"  # the name of a Node that stands for a persistent id
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list}
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # others take all since the mark


def parse(data: bytes, names: list[str]) -> Any:
    """The pickled value. Every global is also added to `names`, even if reading fails later."""
    try:
        return _run(data, names)
    except (IndexError, KeyError, TypeError, AttributeError) as error:  # what ill-formed opcodes come to
        raise ValueError(f"its pickle is corrupt ({error})") from None


def _run(data: bytes, names: list[str]) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}

    def operands(code: str) -> list[Any]:
        nonlocal stack
        if code in _OPERAND_COUNTS:
            return [stack.pop() for _ in range(_OPERAND_COUNTS[code])][::-1]
        items, stack = stack, outer.pop()
        return items

    for opcode, argument, _ in pickletools.genops(data):
        code = opcode.name
        if code in _LITERALS or code in _CONSTANTS:
            stack.append(_CONSTANTS.get(code, argument))
        elif code in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif code in _CONTAINERS:
            stack.append(_CONTAINERS[code]())
        elif code == "MARK":
            outer.append(stack)
            stack = []
            if len(outer) > MAX_NESTING:
                raise ValueError(f"its pickle is nested more than {MAX_NESTING} levels deep")
        elif code.startswith("TUPLE"):
            items = operands(code)
            stack.append(tuple(items))
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            items = operands(code)
            list.extend(stack[-1], items)
        elif code in ("SETITEM", "SETITEMS"):
            items = operands(code)
            if any(isinstance(key, tuple) for key in items[::2]):  # hashing one can take for ever
                raise ValueError("its pickle has a tuple as a key")
            dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
        elif code in ("GLOBAL", "STACK_GLOBAL"):
            names.append(".".join(operands("TUPLE2") if argument is None else argument.split(" ")))
            stack.append(Node(names[-1]))
        elif code in ("REDUCE", "NEWOBJ"):
            stack.append(_call(*operands("TUPLE2")))
        elif code == "BINPERSID":
            stack.append(Node(STORAGE, (*stack.pop(),)))
        elif code == "BUILD":
            state = stack.pop()
            if not isinstance(stack[-1], dict):  # a state dict's own attributes are of no use here
                stack[-1].state = state
        elif code not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"its pickle uses the opcode {code}, which no state dict needs")
    return stack.pop()


def _call(function: Node, args: tuple) -> Any:
    if not isinstance(args, tuple):
        raise TypeError("a call's arguments are not a tuple")
    if function.name == "collections.OrderedDict" and not args:
        return {}
    return args[0] if function.name == "torch.Size" else Node(function.name, args)


def find(value: Any, name: str, seen: set[int]) -> bool:
    """Whether the global is anywhere in `value`. What is in `seen` is not searched again."""
    pending = [value]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Node):
            if item.name == name:
                return True
            pending += [item.args, item.state]
        elif isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
    return False
