"""Makes and edits checkpoints with the safetensors library, and none of the package's own writers."""

import json
import shutil
import zipfile

import safetensors.torch
import torch
from stored_cases import STORE
from support import assert_equal, assert_same_storage
from torch import nn

from float8 import Float8Tensor

FOREIGN = STORE / "foreign"


def copy_of(name, tmp_path):
    source = FOREIGN / name if (FOREIGN / name).exists() else STORE / "native-v1" / name
    ignored = shutil.ignore_patterns("expected.*", *["model.pt"] * (source.parent != FOREIGN))
    return shutil.copytree(source, tmp_path / name, ignore=ignored)


def expected(name):
    return safetensors.torch.load_file(FOREIGN / name / "expected.safetensors")


def write(folder, tensors, quantization=None, metadata=None):
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors", metadata)
    if quantization is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


def write_pickle(file, data, others=None):
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in ((others or {}) | {"model/data.pkl": data}).items():
            archive.writestr(name, content)
    return file


def raw(file):
    with safetensors.safe_open(file, "pt", backend="pread") as opened:
        return opened.get_tensors(), opened.metadata()


def edit_tensors(folder, changes):
    """None removes a tensor, and a function changes it."""
    tensors, metadata = raw(folder / "model.safetensors")
    tensors |= {key: value(tensors[key]) if callable(value) else value for key, value in changes.items()}
    return write(folder, {key: value for key, value in tensors.items() if value is not None}, metadata=metadata)


def edit_json(file, change):
    change(value := json.loads(file.read_text()))
    file.write_text(json.dumps(value))


def fp8_data(*shape, dtype=torch.float8_e4m3fn):
    return (torch.randn(shape) * 30).to(dtype)


def mlp(sizes=(48, 80, 16), dtype=torch.bfloat16, device=None):
    layers = [nn.Linear(*sizes[i : i + 2], bias=i != 1, dtype=dtype, device=device) for i in range(len(sizes) - 1)]
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])


def tiny(kind, **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if kind in ("mixtral", "gpt_oss"):
        sizes |= {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | options)
    ).eval()


def on_meta(folder, **options):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def assert_same_state(actual, wanted):
    assert actual.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
        assert isinstance(actual[name], Float8Tensor) == isinstance(tensor, Float8Tensor), name
        if isinstance(tensor, Float8Tensor):
            assert_same_storage(actual[name], tensor)
            assert_equal(actual[name].input_scale, tensor.input_scale)
            assert actual[name]._layout.transposed == tensor._layout.transposed
        else:
            assert_equal(actual[name], tensor)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
