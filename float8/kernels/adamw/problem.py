"""The call of AdamW's step. It has the arguments of its reference, in their order."""

from typing import NamedTuple

from float8.kernels.specs import TensorOrSpec, TensorSpec
from float8.recipe import Block, grid_shape

_SAMPLE_VALUES = 2**14


class AdamWStep(NamedTuple):
    weight: TensorOrSpec
    scale: TensorOrSpec  # None for a dense weight
    block: Block
    grad: TensorOrSpec
    state: tuple[TensorOrSpec, ...]
    coefficients: TensorOrSpec
    seed: TensorOrSpec

    def sample(self) -> "AdamWStep":
        shape: tuple[int, ...] = (min(self.weight.numel(), _SAMPLE_VALUES + self.weight.numel() % 8),)
        if self.scale is not None:
            *experts, rows, columns = self.weight.shape
            enough_rows = max(self.block[0] + 3, _SAMPLE_VALUES // columns + 3)
            shape = (*(min(count, 2) for count in experts), min(rows, enough_rows), columns)

        def smaller(spec: TensorSpec) -> TensorSpec:
            return spec.new(*shape)._replace(is_aligned=spec.is_aligned)

        return AdamWStep(
            smaller(self.weight),
            self.scale and self.scale.new(*grid_shape(shape, self.block)),
            self.block,
            smaller(self.grad),
            tuple(map(smaller, self.state)),
            self.coefficients._replace(is_aligned=True),
            self.seed._replace(is_aligned=True),
        )

    def with_own_outputs(self) -> "AdamWStep":
        """Returns the call with copies of the tensors that it writes to."""
        scale = None if self.scale is None else self.scale.clone()
        return self._replace(weight=self.weight.clone(), scale=scale, state=tuple(each.clone() for each in self.state))
