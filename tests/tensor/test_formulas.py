"""torch's own formulas read a weight as they read a dense one. test_opinfo.py samples all of them; these always run."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, weight

from float8 import Float8Tensor

FORMULAS = {
    # The compiler has decompositions of these, which the dispatcher cannot call.
    "batch_norm": lambda w: F.batch_norm(w, None, None, training=True),
    "instance_norm": F.instance_norm,
    "interpolate": lambda w: F.interpolate(w, scale_factor=2),
    # These write to scratch memory that they take like their input.
    "hinge_embedding_loss": lambda w: F.hinge_embedding_loss(w, -torch.ones_like(w), reduction="none"),
    "gumbel_softmax": F.gumbel_softmax,
    # This conjugates lazily.
    "hfftn": torch.fft.hfftn,
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_formula_gives_the_dense_result(device, name, mode):
    w, results = weight(4, 6, 6, activations="none", device=device), []
    for each in (w, w.dequantize()):
        torch.manual_seed(0)
        with mode():
            results.append(FORMULAS[name](each))
    assert type(results[0]) is torch.Tensor
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_formula_that_widens_its_input_starts_from_the_dense_values(device):
    w = weight(6, 8, dtype=torch.bfloat16, device=device)
    assert_equal(torch.float_power(w, 2), torch.float_power(w.dequantize(), 2))


def test_a_gradient_is_the_dense_one_and_a_hook_still_gets_fp8_copies(device):
    w, copies = weight(6, 8, device=device), []
    x = torch.randn(6, 8, device=device, requires_grad=True)
    x.register_hook(lambda gradient: copies.append(w.clone()))
    actual, expected = (torch.autograd.grad(torch.lerp(x, x * 2, each).sum(), x) for each in (w, w.dequantize()))
    assert_equal(actual, expected)
    assert {type(each) for each in copies} == {Float8Tensor}


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: torch.inner(x, w),
        lambda x, w: torch.einsum("mk,nk->mn", x, w),
        lambda x, w: torch.linalg.multi_dot([x, w, x]),
        lambda x, w: torch.cdist(x, w),
    ],
)
def test_autocast_works_the_same_in_inference_mode(device, formula):
    x, w = torch.randn(32, 32, device=device), weight(32, 32, activations="none", device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = formula(x, w)
        with torch.inference_mode():
            assert_equal(formula(x, w), expected)
            assert expected.dtype == formula(x, w.dequantize()).dtype
