import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import GRANULARITIES, assert_equal, assert_same_storage, exact, quick, weight

from float8 import Float8Tensor

bounds = st.none() | st.integers(-310, 310) | st.sampled_from([0, 128, 256])
slices = st.builds(slice, bounds, bounds, st.sampled_from([1, 1, 1, 2, 7]))


def through_torch_save(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def experts(*indices):
    return torch.tensor(indices)


STAYS_FP8 = {
    "transpose": lambda w: w.mT,
    "t": lambda w: w[0].t(),
    "permute": lambda w: w.permute(0, 2, 1),
    "select": lambda w: w[-1],
    "index": lambda w: w[experts(2, 0, 0)],
    "index by a scalar tensor": lambda w: w[torch.tensor(1)],
    "index_select": lambda w: w.index_select(0, experts(1, 1).to(w.device)),
    "mask": lambda w: w[torch.tensor([True, False, True])],
    "mask of two dimensions": lambda w: w.view(3, 1, 150, 140)[torch.tensor([[True], [False], [True]])],
    "narrow": lambda w: w.narrow(1, 100, 30),
    "split": lambda w: w.split(70, 1)[1],
    "split by sizes": lambda w: w.mT.split([10, 130], 1)[1],
    "chunk": lambda w: w[0].chunk(3)[2],
    "unbind": lambda w: w.unbind()[1],
    "unsqueeze": lambda w: w[0][None].squeeze(0),
    "regroup": lambda w: w.reshape(3, 1, 150, 140),
    "cat experts": lambda w: torch.cat([w, w[:1]]),
    "cat rows": lambda w: torch.cat([w[0], w[1, 7:], w[2, :0]]),
    "cat columns": lambda w: torch.cat([w[0, :, :128], w[1]], dim=1),
    "cat transposed": lambda w: torch.cat([w[0].T, w[1].T], dim=1),
    "stack": lambda w: torch.stack([w[2], w[0]]),
    "detach": lambda w: w.detach(),
    "data": lambda w: w.data,
    "clone": lambda w: w.mT[:, 3:, 5:].clone(),
    "contiguous": lambda w: w.mT.contiguous(),
    "cpu": lambda w: w.to("cpu", non_blocking=False, copy=True),
    "deepcopy": lambda w: copy.deepcopy(w.mT[1, 5:]),
    "pickle": lambda w: pickle.loads(pickle.dumps(w.mT[:, 5:])),
    "torch.save": lambda w: through_torch_save(w.mT),
}


@pytest.mark.parametrize("name", STAYS_FP8)
@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("used_in_inference", [False, True])
def test_stays_fp8_and_keeps_its_values(device, name, made_in_inference, used_in_inference):
    for granularity, activations in zip(GRANULARITIES, ("auto", "static", "dynamic", "static"), strict=True):
        with torch.inference_mode(made_in_inference):
            w = weight(3, 150, 140, granularity=granularity, activations=activations, device=device)
        with torch.inference_mode(used_in_inference):
            result = STAYS_FP8[name](w)
        assert type(result) is Float8Tensor
        assert_equal(result.dequantize(), STAYS_FP8[name](w.dequantize()))
        assert result.recipe.activations == activations
        if activations == "static":
            assert_equal(result.input_scale, torch.full(result.shape[:-2], 0.02))


@quick
@given(st.sampled_from(GRANULARITIES), slices, slices, slices)
def test_any_cut_is_right_and_says_so_in_its_attributes(device, granularity, rows, columns, again):
    w = weight(300, 270, granularity=granularity, device=device)
    cut, expected = w[rows, columns][again], w.dequantize()[rows, columns][again]
    assert type(cut) is Float8Tensor
    assert_equal(cut.dequantize(), expected)
    assert_equal(exact(cut).float(), expected)
    assert_equal(w.T[columns, rows].T[again].dequantize(), expected)
    assert_equal(Float8Tensor(cut.qdata, cut.scale, cut.recipe, cut.dtype).dequantize(), expected)


def test_aligned_cuts_and_joins_keep_the_recipe():
    for granularity in ("row", "block"):
        w = weight(300, 256, granularity=granularity)
        assert_same_storage(torch.cat(w.split(128)), w)
    assert weight(8, 8, granularity="tensor")[2:5].recipe.granularity == "tensor"
    assert torch.cat([weight(8, 8, granularity="tensor")] * 2).recipe.granularity == "row"


def test_joining_different_kinds():
    row, block = weight(5, 300), weight(130, 300, granularity="block")
    joined = torch.cat([row, block])
    assert joined.recipe.granularity == (1, 128)
    assert_equal(joined.dequantize(), torch.cat([row.dequantize(), block.dequantize()]))
    assert_equal(torch.cat([row, torch.ones(1, 300)]), torch.cat([row.dequantize(), torch.ones(1, 300)]))


READS = {
    "row": lambda w: w[3],
    "element": lambda w: w[3, -2],
    "flat": lambda w: w.T.reshape(-1)[5:50].view(5, 9).T,
    "heads": lambda w: w.view(4, 5, 30).unbind(1)[2],
    "diagonal": lambda w: w.diagonal(1),
    "bits": lambda w: w.view(torch.int32),
    "arithmetic": lambda w: (w * w.flip(0)).sum(1),
    "comparison": lambda w: w > 0,
    "integers": lambda w: w.to(torch.int32),
    "zeros_like": torch.zeros_like,
    "new_full": lambda w: w.new_full((2,), 3),
    "columns": lambda w: w[:, torch.tensor([1, 3])],
    "einsum": lambda w: torch.einsum("nk,nk->n", w, w),
    "saved row": lambda w: through_torch_save(w[3]),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_reads_dequantize(device, name, mode):
    w = weight(20, 30, granularity=(3, 20), device=device)
    with mode():
        torch.testing.assert_close(READS[name](w).clone(), READS[name](w.dequantize()))


@pytest.mark.parametrize("dims", [2, 3])
def test_a_mask_may_reach_into_the_experts(device, dims):
    w = weight(3, 8, 16, granularity=(3, 20), device=device)
    mask = torch.rand(w.shape[:dims], device=device) > 0.5
    assert_equal(w[mask], w.dequantize()[mask])


def test_python_values():
    w = weight(3, 4)
    assert f"{w[1, 2]:.3f}" == f"{w.dequantize()[1, 2]:.3f}"
    assert w[1, 2].item() == w.tolist()[1][2] == w.numpy()[1, 2] == w.dequantize()[1, 2].item()
    with pytest.raises(ValueError, match="read-only"):
        w.numpy()[0] = 1


@pytest.mark.parametrize(
    "cast", [torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double, lambda w: w.type(torch.float64)]
)
def test_a_cast_relabels_a_copy(device, cast):
    w = weight(8, 16, device=device)
    result = cast(w)
    assert_same_storage(result, w)
    assert_equal(result.dequantize(), cast(exact(w)))
    result.zero_()
    assert w.any()


def test_a_module_moves_and_casts(device):
    layer = torch.nn.Linear(16, 8)
    layer.weight = parameter = torch.nn.Parameter(weight(8, 16), requires_grad=False)
    original = parameter.clone()
    layer.to(device).half()
    assert layer.weight is parameter and isinstance(parameter, torch.nn.Parameter)
    assert (parameter.dtype, parameter.qdata.device.type) == (torch.float16, device)
    assert_same_storage(parameter, original)
    for duplicate in (copy.deepcopy(parameter), through_torch_save(parameter), pickle.loads(pickle.dumps(parameter))):
        assert isinstance(duplicate, torch.nn.Parameter) and not duplicate.requires_grad
        assert_same_storage(duplicate, original)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_empty_like_takes_a_copy_whole_or_in_parts(device, granularity):
    w = weight(200, 16, granularity=granularity, activations="static")
    whole = torch.empty_like(w.to("meta"), device=device).copy_(w)
    assert_same_storage(whole, w)
    assert_equal(whole.input_scale, w.input_scale)
    in_parts = torch.empty_like(w, device=device)
    in_parts[:50] = 1e-20
    torch.testing.assert_close(in_parts[:51, 0].tolist(), [1e-20] * 50 + [0.0], rtol=1e-6, atol=0)


def test_setting_data_replaces_the_storage(device):
    parameter = torch.nn.Parameter(weight(8, 16), requires_grad=False)
    other = weight(4, 32, granularity="tensor", dtype=torch.bfloat16, device=device)
    parameter.data = other
    assert (parameter.shape, parameter.dtype, parameter.device) == (other.shape, other.dtype, other.device)
    x = torch.randn(2, 32).to(device, torch.bfloat16)
    assert_equal(F.linear(x, parameter), F.linear(x, other))


def test_safetensors_refuses_rather_than_writing_garbage(tmp_path):
    with pytest.raises(RuntimeError, match=r"Save it with float8\.save"):
        safetensors.torch.save_file({"weight": weight(8, 16)}, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_newer_pickle_is_refused():
    rebuild, (version, fields) = weight(2, 2).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match="upgrade float8"):
        rebuild(version + 1, fields)


@pytest.mark.gpu
def test_offloading_through_pinned_memory_and_a_side_stream():
    w = weight(256, 256, granularity="block", activations="static")
    pinned = w.pin_memory()
    assert pinned.is_pinned() and pinned.qdata.is_pinned() and not w.is_pinned()
    assert torch.empty_like(w, pin_memory=True).is_pinned()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        moved = pinned.to("cuda", non_blocking=True)
        copied = torch.empty_like(moved).copy_(pinned, non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    moved.record_stream(torch.cuda.current_stream())
    back = moved.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    for result in (moved, copied, back):
        assert_same_storage(result, w)


def test_data_ptr_tells_weights_apart_but_is_not_their_address():
    w, other = weight(8, 16), weight(8, 16)
    assert w.data_ptr() == w.detach().data_ptr() not in (0, other.data_ptr(), w.qdata.data_ptr())
    assert w.to("meta").data_ptr() == 0


def test_the_constructor_does_not_quantize():
    with pytest.raises(TypeError, match="takes fp8 data and its scales"):
        Float8Tensor(torch.randn(8, 16))
