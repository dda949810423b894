"""Stacked experts and their routers, told by how a mixture of experts is built."""

import functools
from collections.abc import Iterator

from torch import Size, Tensor, nn

from float8._compat import _torch
from float8._compat._torch import own_children, own_parameters


def is_stack(attribute: str, parameter: Tensor) -> bool:
    """Tells whether it is a stack of matrices. Class tokens have three dimensions too, but one of size 1."""
    return parameter.ndim == 3 and min(parameter.shape) > 1 and "bias" not in attribute


class Surroundings:
    """Finds the shapes that a module holds only once, however many of its children ask."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @functools.cached_property
    def shapes(self) -> set[Size]:
        """Returns the shapes of all of the module's parameters."""
        return {each.shape for each in self.module.parameters() if not nn.parameter.is_lazy(each)}

    @functools.cached_property
    def stacks(self) -> set[Size]:
        """Returns the shapes of the module's own stacks, and of its children's."""
        return {stack.shape for each in (self.module, *self.module.children()) for stack in _stacks_of(each)}


def holds_experts(module: nn.Module, name: str, parent: Surroundings, parameter: Tensor) -> bool:
    """Tells whether the module's stack has a matrix for each expert. `name` is what the parent calls the module."""
    count, *sizes = parameter.shape
    if "expert" in f"{type(module).__name__} {name}".lower():
        return True
    if any("expert" in key and type(value) is int and value == count for key, value in vars(module).items()):
        return True
    others = [other for other in _stacks_of(module) if other is not parameter and len(other) == count]
    if count <= min(sizes) and any(set(other.shape[1:]) & set(sizes) for other in others):  # the layers of an MLP
        return True
    return any(_routes_to(shape, parameter.shape) for shape in parent.shapes)


def is_beside_experts(weight: Tensor, name: str, surroundings: Surroundings) -> bool:
    """Tells whether a Linear's weight, in the parent's child `name`, scores the experts that lie beside it."""
    if any(len(weight) == stack[0] and _routes_to(weight.shape, stack) for stack in surroundings.stacks):
        return True
    if name != "gate":
        return False
    # "gate" also names half of a gated MLP.
    parent = surroundings.module
    lists = (child for child in parent.children() if isinstance(child, nn.ModuleList | nn.ModuleDict))
    is_labelled = any("expert" in sibling.lower() for sibling in (*own_children(parent), *own_parameters(parent)))
    return is_labelled or any(len(each) == len(weight) for each in lists)


def _stacks_of(module: nn.Module) -> Iterator[Tensor]:
    if not isinstance(module, _torch.Convolution):
        named = module.named_parameters(recurse=False)
        yield from (each for name, each in named if not nn.parameter.is_lazy(each) and is_stack(name, each))


def _routes_to(matrix: Size, stack: Size) -> bool:
    """Tells whether it is a router, which takes the experts' input and gives a score for each of them."""
    count, *sizes = stack
    return any(count < size and tuple(matrix) in ((count, size), (size, count)) for size in sizes)
