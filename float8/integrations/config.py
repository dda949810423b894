"""Defines `Float8Config`, which transformers and diffusers share."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from float8.model.overrides import Overrides, check_overrides
from float8.model.selection import Filter
from float8.recipe import Recipe
from float8.tensor.quantization import check_options

# transformers insists on its own base class. diffusers takes any that has the same methods.
if TYPE_CHECKING or find_spec("transformers"):
    from transformers.utils.quantization_config import QuantizationConfigMixin
else:
    from diffusers.quantizers.quantization_config import QuantizationConfigMixin


class _Method(str):
    """Makes the method's name look like a member of diffusers' enum."""

    @property
    def value(self) -> str:
        return str(self)


class Float8Config(QuantizationConfigMixin):
    """As `quantization_config`, makes `from_pretrained` quantize each weight as it loads it.

    It serves the models of transformers and diffusers, and a pipeline's `quant_mapping`. The arguments are those of
    `quantize_`.
    """

    def __init__(
        self,
        recipe: Recipe = Recipe(),  # noqa: B008
        filter_fn: Filter | None = None,
        *,
        overrides: Overrides | None = None,
        convolutions: bool = False,
    ) -> None:
        check_options(recipe, "nearest", None)
        check_overrides(overrides := {} if overrides is None else overrides)
        if any(each and each.activations == "static" for each in (recipe, *overrides.values())):
            raise ValueError("activations='static' needs input scales: load the dense model, and use float8.quantize_")
        self.quant_method: Any = _Method("float8")
        self.recipe, self.filter_fn, self.convolutions = recipe, filter_fn, convolutions
        self.overrides = dict(overrides)
        self._stored: Any = None  # for transformers' quantizer

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        return (cls(), kwargs) if return_unused_kwargs else cls()

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": "float8"}  # each weight's recipe is stored beside it

    to_diff_dict = to_dict

    def get(self, key: str, default: Any = None) -> Any:
        return self.to_dict().get(key, default)

    def __repr__(self) -> str:
        return f"Float8Config({self.recipe})"
