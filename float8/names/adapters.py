"""Which of a model's layers a LoRA means by a name."""

import collections
import re
from collections.abc import Iterable

from torch import nn

from float8._compat import _diffusers
from float8._compat._torch import COMPILED_CHILD
from float8._compat._transformers import has_conversions
from float8._compat.classes import is_a
from float8.model.pipelines import is_denoiser
from float8.model.selection import Owner, owners_by_parameter
from float8.names.denoisers import architecture_of
from float8.names.language_models import links_in_transformers
from float8.names.tables import Link

# What trainers put before a layer's name, and the components of a pipeline that it may stand for, in order.
_DENOISER: tuple[str, ...] = ()
_T5 = ("text_encoder_3", "text_encoder_2", "text_encoder")
_PREFIXES = {
    **dict.fromkeys(("", "base_model.model.", "transformer.", "unet."), _DENOISER),
    **dict.fromkeys(("diffusion_model.", "model.diffusion_model.", "conditional_transformer."), _DENOISER),
    "lora_prior_unet_": ("prior",),
    **dict.fromkeys(("lora_unet_", "lora_unet__", "lora_transformer_", "lycoris_", "lora_"), _DENOISER),
    **dict.fromkeys(("text_encoder.", "lora_te_", "lora_te1_", "text_encoders.clip_l.transformer."), ("text_encoder",)),
    **dict.fromkeys(("text_encoder_2.", "lora_te2_", "text_encoders.clip_g.transformer."), ("text_encoder_2",)),
    **dict.fromkeys(("text_encoder_3.", "lora_te3_", "text_encoders.t5xxl.transformer."), _T5),
}


def plain_name(name: str) -> str:
    """Removes the parts of a name that torch.compile and PEFT add."""
    return ".".join(part for part in name.split(".") if part not in (COMPILED_CHILD, "base_layer"))


def _layer_of(key: str) -> str:
    return re.sub(r"(^|\.)(weight|bias)$", "", key)


class Layers:
    """Holds one model's parameters by layer, and the names by which files know those layers."""

    def __init__(self, model: nn.Module) -> None:
        # A parameter that is neither a weight nor a bias is also a layer of its own, with itself as the weight.
        self.parameters: dict[str, dict[str, list[Owner]]] = collections.defaultdict(dict)
        self._modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
        for owners in owners_by_parameter(model):
            for owner in owners:
                self.parameters[plain_name(owner.module_name)][owner.attribute] = owners
                if owner.attribute not in ("weight", "bias"):
                    self.parameters[plain_name(owner.name)]["weight"] = owners

        self._model = self._modules[""]
        keys = dict.fromkeys(map(plain_name, model.state_dict(keep_vars=True)))  # which looks up no kept base
        self._meanings: dict[str, set[Link]] = collections.defaultdict(set)
        self._underscored: dict[str, set[Link]] = collections.defaultdict(set)
        self.architecture = architecture_of(self._model, keys)
        for key, link in self.architecture.all_links(keys).items() if self.architecture else ():
            self._add(key, link)
        for name in list(self.parameters):
            self._add(f"{name}.weight", own := Link((f"{name}.weight",)))
            if is_a(self._model, "CLIPTextModel"):  # transformers 5 dropped this level
                self._add(f"text_model.{name}", own)
        for name in list(self.parameters):
            parent, _, last = name.rpartition(".")
            for fused, parts in _diffusers.FUSED_PROJECTIONS.items():  # trained on a model that was fused
                if last == parts[0]:
                    self._add(f"{parent}.{fused}", Link(tuple(f"{parent}.{part}" for part in parts)), is_only=True)

    def _add(self, key: str, link: Link, is_only: bool = False) -> None:
        """Lets the layer of a file's key mean those of the link's keys, if the model has them."""
        name, layers = _layer_of(key), tuple(_layer_of(plain_name(each)) for each in link.names)
        if all(layer in self.parameters for layer in layers):
            for meanings in (self._meanings[name], self._underscored[name.replace(".", "_")]):
                if is_only:
                    meanings.clear()
                meanings.add(link._replace(names=layers))

    def learn(self, names: Iterable[str]) -> None:
        """Asks transformers about the unknown ones of these names, which an earlier release may have given."""
        keys = [f"{name}.weight" for name in names if name not in self._meanings]
        if keys and has_conversions(self._model):
            for key, link in links_in_transformers(keys, self._model).items():
                self._add(key, link)

    def meanings(self, name: str, is_underscored: bool) -> set[Link]:
        if is_underscored:
            return self._underscored.get(name, set())
        # ComfyUI calls a norm's weight its scale. Older diffusers kept adapters in an attention's processor.
        in_processor = re.sub(r"\.processor\.(to_\w+)_lora$", r".\1", name).replace(".to_out", ".to_out.0")
        spellings = (name, name.removesuffix(".scale"), in_processor if name.endswith("_lora") else name)
        return next((self._meanings[each] for each in spellings if each in self._meanings), set())

    def fused_copies(self, layer: str) -> list[tuple[str, int]]:
        """Returns the layers in which `fuse_qkv_projections` repeated this one, and its first row in each."""
        parent, _, last = layer.rpartition(".")
        return [
            (f"{parent}.{fused}", sum(self.outputs(f"{parent}.{part}") for part in parts[: parts.index(last)]))
            for fused, parts in _diffusers.FUSED_PROJECTIONS.items()
            if last in parts and all(f"{parent}.{name}" in self.parameters for name in (fused, *parts))
        ]

    def outputs(self, layer: str) -> int:
        return len(self.parameters[layer]["weight"][0].parameter)


class Names:
    """Finds layers among a pipeline's components, or in one model whose component is ""."""

    def __init__(self, models: dict[str, nn.Module]) -> None:
        self.layers = {component: Layers(model) for component, model in models.items()}
        denoisers = sorted(filter(is_denoiser, models), key=len)  # transformer before transformer_2
        self._components = {
            prefix: next((name for name in (*(choices or denoisers), "") if name in models), None)
            for prefix, choices in _PREFIXES.items()
        } | {f"{component}.": component for component in models if component}

    def learn(self, names: Iterable[str]) -> None:
        """Prepares to find these names. transformers is slow to ask, and so is asked about all at once."""
        unknown = [name for name in names if not self.find(name)]
        for prefix, component in self._components.items():
            if component is not None and not prefix.endswith("_"):
                self.layers[component].learn(name.removeprefix(prefix) for name in unknown if name.startswith(prefix))

    def find(self, name: str) -> tuple[str, Link] | None:
        """Returns the component and the layers that a file means by this name, or None."""
        found: set[tuple[str, Link]] = set()
        for prefix, component in self._components.items():
            if component is not None and name.startswith(prefix):
                meanings = self.layers[component].meanings(name.removeprefix(prefix), prefix.endswith("_"))
                found |= {(component, meaning) for meaning in meanings}
                if found and not prefix:
                    break  # a layer's own name has no rivals
        if len(found) > 1:
            rivals = sorted(f"{component}.{meaning.names[0]}".lstrip(".") for component, meaning in found)
            raise ValueError(f"{name} could mean {' or '.join(rivals)}")
        return next(iter(found), None)
