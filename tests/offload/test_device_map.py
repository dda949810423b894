"""`quantize_`, `dequantize_`, fitting and `compare` of a model that accelerate has offloaded."""

import copy
import sys
import weakref

import pytest
import torch
from architectures import build, logits
from support import assert_equal, assert_same_storage
from torch import nn

import float8
from float8 import Float8Tensor, Recipe
from float8.offload.weight_store import WeightStore

accelerate = pytest.importorskip("accelerate")

UP = "model.layers.1.mlp.up_proj"


def offloaded(model, way, folder, device="cpu"):
    """A twin of the model. The folder "dense" stands for the user's checkpoint."""
    main = 0 if device == "cuda" else "cpu"
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], main)
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cpu" if way == "host" else "disk")
    if way == "cpu_offload":
        return accelerate.cpu_offload(copy.deepcopy(model), torch.device(device))
    if way == "preloaded":
        return accelerate.cpu_offload(copy.deepcopy(model), torch.device(device), preload_module_classes=["LlamaMLP"])
    if way == "offload_dir":
        twin = copy.deepcopy(model)
        # accelerate knows a tie by its address, and would take another weight for it if that memory were reused.
        twin.kept_alive = twin.lm_head.weight.detach()
        return accelerate.dispatch_model(twin, device_map, offload_dir=folder / "offload")
    model.save_pretrained(folder / "dense")
    if model.config.tie_word_embeddings and way == "disk":  # transformers cannot run a tie that is half on disk
        device_map["lm_head"] = main
    device_map = {"": "disk"} if way == "all on disk" else device_map
    return type(model).from_pretrained(folder / "dense", device_map=device_map, offload_folder=folder / "offload")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_state(model, expected):
    state = WeightStore(model).state_dict()
    for name, wanted in expected.state_dict().items():
        assert type(state[name]) is type(wanted), name
        (assert_same_storage if isinstance(wanted, Float8Tensor) else assert_equal)(state[name].cpu(), wanted.cpu())


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("llama", way) for way in ("disk", "cpu_offload", "preloaded", "offload_dir")),
        *(("tied_llama", way) for way in ("disk", "all on disk", "cpu_offload", "offload_dir")),
        ("mixtral", "disk"),
        ("gpt2", "all on disk"),
        pytest.param("tied_llama", "host", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("has_run", [False, True])
def test_the_model_is_that_which_quantizing_in_memory_gives(device, tmp_path, name, way, has_run):
    expected = build(name, num_hidden_layers=2)
    model = offloaded(expected, way, tmp_path, device)
    if has_run:
        logits(model)
    files, options = files_in(tmp_path), {"overrides": {"lm_head": Recipe("block")}}
    reports = [float8.quantize_(each, **options) for each in (model, expected.to(device))]
    assert repr(reports[0]) == repr(reports[1])
    for _ in range(2):
        torch.testing.assert_close(logits(model).cpu(), logits(expected).cpu())
    assert_same_state(model, expected)
    assert all(weight.skipped for weight in float8.quantize_(model, **options).weights)

    for each in (model, expected):
        float8.dequantize_(each)
    torch.testing.assert_close(logits(model).cpu(), logits(expected).cpu())
    assert_same_state(model, expected)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert files_in(tmp_path) == files


@pytest.mark.filterwarnings("ignore:.*offloaded modules")
@pytest.mark.parametrize("name", ["tied_llama", "mixtral"])
def test_it_is_saved_and_opened_on_disk_and_dequantized(tmp_path, name):
    expected = build(name, num_hidden_layers=2)
    model = offloaded(expected, "disk", tmp_path)
    for each in (model, expected):
        float8.quantize_(each)
    prompt = torch.tensor([[3, 4, 5]])
    assert_equal(*(each.generate(prompt, max_new_tokens=2, do_sample=False) for each in (model, expected)))
    model.save_pretrained(tmp_path / "fp8")
    model = float8.from_pretrained(tmp_path / "fp8", device_map=model.hf_device_map, offload_folder=tmp_path / "again")
    assert_same_state(model, expected)
    for each in (model, expected):
        float8.dequantize_(each)
    torch.testing.assert_close(logits(model), logits(expected))


@pytest.mark.parametrize(
    ("name", "way"),
    [("tied_llama", "disk"), ("tied_llama", "all on disk"), ("llama", "preloaded"), ("mixtral", "disk")],
)
def test_save_writes_what_it_writes_of_the_model_in_memory(tmp_path, name, way):
    expected = build(name, num_hidden_layers=2)
    model = offloaded(expected, way, tmp_path)
    for each, folder in ((model, "offloaded"), (expected, "expected")):
        float8.quantize_(each)
        logits(each)
        float8.save(each, tmp_path / folder)
    assert len({(tmp_path / folder / "model.safetensors").read_bytes() for folder in ("offloaded", "expected")}) == 1


def test_dense_copies_are_freed_but_a_state_dict_of_the_users_is_kept():
    model = nn.Sequential(nn.Linear(64, 64))
    state = model.state_dict()
    accelerate.cpu_offload(model, torch.device("cpu"), state_dict=state)
    float8.quantize_(model)
    assert type(state["0.weight"]) is torch.Tensor
    dense = weakref.ref(state["0.weight"])
    del state
    assert dense() is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_what_was_on_disk_is_mapped_from_the_offload_folder(tmp_path):
    model = offloaded(build("llama", num_hidden_layers=2), "disk", tmp_path)
    float8.quantize_(model)
    address = WeightStore(model).state_dict()[f"{UP}.weight"].qdata.data_ptr()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path / "offload") in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def test_nan_in_an_offloaded_weight_changes_nothing(tmp_path):
    dense = build("llama", num_hidden_layers=2)
    dense.get_submodule(UP).weight.data[0, 0] = torch.nan
    model = offloaded(dense, "disk", tmp_path)
    with pytest.raises(ValueError, match=f"NaN or inf in {UP}"):
        float8.quantize_(model)
    assert not any(isinstance(parameter, Float8Tensor) for parameter in model.parameters())


@pytest.mark.parametrize(("name", "way"), [("tied_llama", "all on disk"), ("mixtral", "disk"), ("llama", "preloaded")])
def test_fitting_and_comparing_give_what_they_give_in_memory(device, tmp_path, name, way):
    device = "cpu" if way == "all on disk" else device  # a device_map that names no GPU runs on the CPU
    dense, batches = build(name, num_hidden_layers=2), list(torch.randint(100, (2, 8, 20), device=device))
    model, on_disk = (offloaded(dense, way, tmp_path / part, device) for part in "ab")
    expected = copy.deepcopy(dense.to(device))
    assert_equal(float8.calibrate(model, batches), float8.calibrate(expected, batches))
    overrides = {"*.q_proj": Recipe(activations="static"), "lm_head": Recipe()}
    reports = [float8.quantize_(each, batches=batches, overrides=overrides) for each in (model, expected)]
    assert repr(reports[0]) == repr(reports[1])
    assert_same_state(model, expected)

    result = float8.compare(dense, expected, batches, activations="dynamic")
    assert float8.compare(dense, model, batches, activations="dynamic") == result
    assert float8.compare(on_disk, model, batches, activations="dynamic", layers=False).kl == result.kl
    with pytest.raises(ValueError, match=r"the reference is offloaded.*layers=False"):
        float8.compare(on_disk, model, batches)


def test_given_input_scales_keep_their_values():
    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(64, 64)), torch.device("cpu"))
    float8.quantize_(model, Recipe(activations="static"), input_scales={"0.weight": 0.25})
    assert WeightStore(model).state_dict()["0.weight"].input_scale == 0.25


def test_a_denoiser_under_sequential_offload():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    expected, x = diffusers.UNet2DModel(block_out_channels=(32,), layers_per_block=1, **blocks), torch.randn(1, 3, 8, 8)
    model = accelerate.cpu_offload(copy.deepcopy(expected), torch.device("cpu"), offload_buffers=True)
    for each in (model, expected):
        float8.quantize_(each, convolutions=True)
    assert_same_state(model, expected)
    assert_equal(model(x, 1).sample, expected(x, 1).sample)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_frozen_weight_stays_frozen_through_offloading_or_a_cast(is_offloaded):
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64))
    if is_offloaded:
        accelerate.cpu_offload(model, torch.device("cpu"))
    float8.quantize_(model)
    float8.dequantize_(model.bfloat16())
    assert [layer.weight.requires_grad for layer in model] == [False, True]
