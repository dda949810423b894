"""Everything in checkpoints/ opens, bit for bit, and runs."""

import io
import json
import subprocess
import zipfile

import pytest
import safetensors.torch
import stored_cases
import torch
from checkpoint_support import FOREIGN, assert_same_state, contents, expected, mlp, on_meta, raw
from products import assert_is_product
from stored_cases import CASES, STORE
from support import ROOT, assert_equal, block_shape, relative_error, run_python
from torch import nn

import float8
from float8 import Float8Tensor
from float8.checkpoint.formats.native import VERSION
from float8.checkpoint.io import pickles

NATIVE = sorted(STORE.glob("native-v*/*"))
NAMES = sorted(path.name for path in FOREIGN.iterdir() if path.is_dir())
ONE_OF_EACH_FAMILY = [
    *("ao011_v1_static_tensor", "ao013_dyn_row_bounds", "ao014_safetensors_colon", "ao018_mxfp8", "ao018_wo_fnuz"),
    *("comfy_quant_tensors", "plain_cast_e4m3", "ct_fp8_static", "deepseek_block_ragged", "fbgemm_fp8"),
    "modelopt_fp8_per_channel",
]


def test_the_manifest_lists_every_file_with_its_hash():
    assert stored_cases.hashes() == stored_cases.listed_hashes()
    assert len(NAMES) >= 56
    assert sum(map(len, contents(STORE).values())) < 6e6


def test_no_commit_changed_or_removed_a_stored_file():
    if not (ROOT / ".git").exists():
        pytest.skip("needs the git history")
    paths = [f"checkpoints/{path.name}" for path in STORE.iterdir() if path.is_dir()]
    log = ["git", "log", "--no-renames", "--diff-filter=DM", "--name-only", "--format=%h", "--", *paths]
    result = subprocess.run(log, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"needs the git history: {result.stderr}")
    assert result.stdout == ""


@pytest.mark.parametrize("case", CASES)
def test_what_is_written_changes_only_with_the_version(case, tmp_path):
    stored = STORE / f"native-v{VERSION}" / case
    state = torch.load(stored / "model.pt", weights_only=True)
    stored_cases.save(state, case, tmp_path)
    wanted = {name: data for name, data in contents(stored).items() if name not in ("model.pt", "expected.safetensors")}
    assert contents(tmp_path) == wanted, "see checkpoints/README.md"

    torch.save(state, tmp_path / "model.pt")
    assert pickled_weights(tmp_path / "model.pt") == pickled_weights(stored / "model.pt"), "see checkpoints/README.md"


def pickled_weights(file):
    """What this package decides about the pickle. The rest is torch's, and varies with its version."""

    def outline(value):
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        if isinstance(value, pickles.StandIn):
            storage, _, shape, *_ = value.args
            return storage.dtype, shape
        return value

    root = pickles.Unpickler(io.BytesIO(zipfile.ZipFile(file).read("model/data.pkl"))).load()
    weights = {k: (v.args[0], outline(v.args[1])) for k, v in root.items() if v.name == "float8._rebuild"}
    assert weights
    return weights


def assert_gives_stored_outputs(model, folder, device):
    wanted = safetensors.torch.load_file(folder / "expected.safetensors")
    with torch.no_grad():
        outputs = model(wanted.pop("input").to(device))
    assert outputs.keys() == wanted.keys()
    for name, output in outputs.items():
        assert output.dtype == wanted[name].dtype
        # Quantizing activations, or failing to, changes an output by 2%.
        assert relative_error(output.cpu(), wanted[name]) < (6e-3 if name == "bf16" else 2e-3), name


def loaded_case(folder, file, device):
    with torch.device("meta"):
        model, recipes = stored_cases.build(folder.name)
    float8.load_(model, folder / file, device=device)
    assert {name: model[name].weight.recipe for name in recipes} == recipes
    return model


@pytest.mark.parametrize("file", ["", "model.pt"])
@pytest.mark.parametrize("folder", NATIVE, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_native_files_run(folder, file, device):
    assert_gives_stored_outputs(loaded_case(folder, file, device), folder, device)


def test_a_native_file_runs_compiled(device, fresh_compiler):
    folder = STORE / "native-v1" / "layouts"
    model = torch.compile(loaded_case(folder, "", device), fullgraph=True, backend=backend(device))
    assert_gives_stored_outputs(model, folder, device)


@pytest.mark.parametrize("folder", NATIVE, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_every_way_to_read_native_files_agrees(folder):
    state = torch.load(folder / "model.pt", weights_only=True)
    assert_same_state(float8.load(folder), state)
    assert_same_state(float8.load(folder / "model.pt"), state)
    for file in folder.glob("model*.safetensors"):  # as docs/format.md tells other programs to
        tensors, metadata = raw(file)
        for name, fields in json.loads(metadata["float8"])["weights"].items():
            data, granularity = tensors[name].float(), fields["granularity"]
            data = data.flatten(1) if tensors[f"{name}_scale"].ndim == 2 else data
            rows, columns = block_shape(granularity if isinstance(granularity, str) else (*granularity,), data.shape)
            scale = tensors[f"{name}_scale"].repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            values = (data * scale[..., : data.shape[-2], : data.shape[-1]]).view(tensors[name].shape)
            assert_equal(state[name].dequantize(torch.float32), values.mT if fields["transposed"] else values)


@pytest.mark.parametrize("name", NAMES)
def test_foreign_weights_are_exact_and_stay_fp8(name):
    state, wanted = float8.load(FOREIGN / name), expected(name)
    weights = {key: tensor for key, tensor in state.items() if isinstance(tensor, Float8Tensor)}
    assert weights.keys() == wanted.keys()
    for key, weight in weights.items():
        assert_equal(weight.dequantize(torch.float32), wanted[key])
    assert {tensor.dtype for key, tensor in state.items() if "_scale" not in key} == {
        torch.float16 if name == "ao017_wo_e5m2" else torch.bfloat16
    }


@pytest.mark.parametrize("name", NAMES)
def test_foreign_activation_modes(name):
    mixed = {"comfy_quant_tensors": {"auto", "none"}, "comfy_scaled_fp8": {"auto", "static"}}
    is_static = "static" in name or name in ("comfy_metadata_header", "modelopt_fp8")
    is_weight_only = any(part in name for part in ("_wo_", "weight_only", "plain", "prefixed", "modelopt_fp8_block"))
    modes = mixed.get(name, {"static" if is_static else "none" if is_weight_only else "auto"})
    cap = 1200 if name in ("fbgemm_fp8", "ao013_dyn_row_bounds") else None
    state = float8.load(FOREIGN / name)
    assert {state[key].recipe.activations for key in expected(name)} == modes
    assert {state[key].recipe.activation_cap for key in expected(name)} == {cap}
    if is_static and (file := FOREIGN / name / "model.safetensors").exists():
        for key, stored in raw(file)[0].items():
            if key.endswith((".input_scale", ".activation_scale")):
                assert state[key.rpartition(".")[0] + ".weight"].input_scale.item() == stored.item()
    if name == "ao011_v1_static_tensor":
        assert state["0.weight"].input_scale.item() == pytest.approx(0.03)


def foreign_model(name, device):
    """In float32: the model, an input, and the output of plain torch with the expected weights."""
    wanted = {key.removeprefix("model.diffusion_model."): value for key, value in expected(name).items()}
    if (FOREIGN / name / "config.json").exists():
        model, x = on_meta(FOREIGN / name), torch.arange(7)[None]
        dense = type(model)(model.config).eval()
    else:
        sizes = [wanted["0.weight"].shape[1], *(len(wanted[key]) for key in sorted(wanted))]
        model, dense, x = mlp(sizes, device="meta"), mlp(sizes, torch.float32), torch.randn(5, sizes[0])
    float8.load_(model, FOREIGN / name, device=device)
    dense.load_state_dict({key: wanted.get(key, value) for key, value in model.state_dict().items()})
    for key in wanted:
        if (weight := model.get_parameter(key)).recipe.activations == "static":
            round_input(dense.get_submodule(key.removesuffix(".weight")), weight.input_scale.item())
    return model.float(), x.to(device), logits(dense, x)


def round_input(layer, scale):
    layer.register_forward_pre_hook(
        lambda _, x: (x[0] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    )


def logits(model, x):
    with torch.no_grad():
        return (model(x) if x.is_floating_point() else model(x, use_cache=False).logits).cpu()


def tolerance(model, device):
    """A GPU's sums differ enough to send a static activation to its other fp8 neighbour, in a later layer.

    The model's output may then move by an fp8 rounding, so `test_foreign_files_run` also checks each layer alone.
    """
    is_static = any(isinstance(p, Float8Tensor) and p.input_scale is not None for p in nn.Module.parameters(model))
    return 1e-4 if device == "cpu" else 2**-5 if is_static else 2e-3


def backend(device):
    return "aot_eager" if device == "cpu" else "inductor"  # on a CPU, Inductor spends its time in the C++ compiler


@pytest.mark.parametrize("name", NAMES)
def test_foreign_files_run(name, device):
    def check_layer(layer, inputs, output):
        if isinstance(layer, nn.Linear) and isinstance(layer.weight, Float8Tensor):
            assert_is_product(output, inputs[0], layer.weight, layer.bias)

    model, x, wanted = foreign_model(name, device)
    for module in model.modules():
        module.register_forward_hook(check_layer)
    assert relative_error(logits(model, x), wanted) < tolerance(model, device)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_foreign_files_run_compiled(name, device, fresh_compiler):
    model, x, wanted = foreign_model(name, device)
    compiled = torch.compile(model, fullgraph=True, backend=backend(device))
    assert relative_error(logits(compiled, x), wanted) < tolerance(model, device)


def test_only_torch_and_safetensors_are_needed(tmp_path):
    output = run_python(f"""
        import pathlib, sys
        for name in ("numpy", "torchao", "transformers", "compressed_tensors", "huggingface_hub", "tqdm"):
            sys.modules[name] = None
        import float8, float8.cli, torch
        for folder in pathlib.Path("checkpoints").glob("*/*/"):
            if folder.is_dir():
                float8.save(float8.load(folder), {str(tmp_path)!r})
        model = torch.nn.Sequential(torch.nn.Linear(32, 32))
        float8.save(model, {str(tmp_path / "dense.safetensors")!r})
        float8.cli.main(["quantize", {str(tmp_path / "dense.safetensors")!r}, {str(tmp_path / "out")!r}])
        float8.load_(model, {str(tmp_path / "out")!r})
        print(type(model[0].weight).__name__)
    """)
    assert output.endswith("Float8Tensor")
