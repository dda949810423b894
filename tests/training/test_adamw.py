"""`float8.AdamW` against torch's on float32 weights, and what it promises beyond that."""

import copy
import io

import pytest
import torch
from support import DENSE_DTYPES, E4M3, E5M2, FNUZ, assert_equal, codes, kept_share, relative_error, weight
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import Float8Tensor, Recipe
from float8.kernels.adamw import ADAMW
from float8.kernels.adamw.problem import AdamWStep
from float8.reference.adamw import Coefficients


def fp8(*shape, device="cpu", dtype=torch.float32, granularity="row", stored_as=E4M3):
    return float8.quantize(torch.randn(shape).to(device, dtype) / 16, Recipe(granularity, dtype=stored_as))


def convolution(device):
    model = nn.Sequential(nn.Conv2d(32, 64, 3, device=device))
    float8.quantize_(model, convolutions=True)
    assert isinstance(model[0].weight, Float8Tensor)
    return model[0].weight.detach()


KINDS = {
    "row": lambda device: fp8(96, 160, device=device, dtype=torch.bfloat16),
    "tensor": lambda device: fp8(96, 160, device=device, granularity="tensor"),
    "block": lambda device: fp8(130, 140, device=device, granularity="block"),
    "groups of e5m2": lambda device: fp8(97, 161, device=device, granularity=(3, 20), stored_as=E5M2),
    "e4m3fnuz": lambda device: fp8(96, 160, device=device, stored_as=FNUZ, dtype=torch.float16),
    "experts": lambda device: fp8(3, 64, 80, device=device, granularity="tensor"),
    "transposed experts": lambda device: fp8(3, 64, 80, device=device).mT,
    "a slice through blocks": lambda device: fp8(130, 200, device=device, granularity="block")[5:100, 30:],
    "negative scales": lambda device: Float8Tensor((w := fp8(96, 160, device=device)).qdata, -w.scale),
    "convolution": convolution,
    "bfloat16": lambda device: torch.randn(96, 160, device=device, dtype=torch.bfloat16) / 4,
    "float16": lambda device: torch.randn(15001, device=device, dtype=torch.float16),
    "channels last": lambda device: torch.randn(32, 48, 3, 3, device=device).to(memory_format=torch.channels_last),
}


def values(parameter):
    parameter = parameter.detach()
    return parameter.dequantize(torch.float32) if isinstance(parameter, Float8Tensor) else parameter.float().clone()


def train(optimizer, gradients):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in gradients:
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()


def changes(start, gradients, **options):
    """How float8's optimizer moves the weight, and how torch's moves a float32 one."""
    before = values(start)
    ours, theirs = nn.Parameter(start), nn.Parameter(before.clone())
    train(float8.AdamW([ours], **options), [[each] for each in gradients])
    train(torch.optim.AdamW([theirs], **options), [[each] for each in gradients])
    return values(ours) - before, values(theirs) - before


def noisy_gradients(like, count):
    direction = torch.randn(like.shape)
    return [(direction + torch.randn(like.shape)).bfloat16().float().to(like.device) for _ in range(count)]


def mixture(device="cpu"):
    made = [KINDS[kind](device) for kind in ("row", "transposed experts", "bfloat16")]
    return [nn.Parameter(each) for each in (*made, torch.tensor(1.0, device=device), torch.ones(0, 3, device=device))]


def random_steps(parameters, count):
    return [[torch.randn(each.shape, device=each.device) for each in parameters] for _ in range(count)]


def snapshot(optimizer):
    found = []
    for parameter in optimizer.param_groups[0]["params"]:
        is_fp8 = isinstance(parameter, Float8Tensor)
        found += [codes(parameter.detach()), parameter.scale] if is_fp8 else [parameter.detach()]
        found += [value for _, value in sorted(optimizer.state[parameter].items())]
    return [each.clone() for each in found]


@pytest.mark.parametrize("kind", KINDS)
def test_updates_at_a_small_rate_are_kept(kind, device):
    start = KINDS[kind](device)
    ours, theirs = changes(start, noisy_gradients(start, 25), lr=2e-5)
    assert kept_share(ours, theirs) == pytest.approx(1, abs=0.1)


def test_the_remainder_keeps_rounding_errors_from_adding_up():
    start, gradients = fp8(64, 64), [[torch.randn(64, 64)] for _ in range(200)]
    unrounded, ours, without = nn.Parameter(values(start)), nn.Parameter(start.clone()), nn.Parameter(start.clone())
    for optimizer in (float8.AdamW([unrounded]), float8.AdamW([ours]), torch.optim.AdamW([without], fused=True)):
        train(optimizer, gradients)
    # One rounding to e4m3 is 2.6% off. The random start and the last rounding make two.
    assert relative_error(values(ours), unrounded) < 0.04 < 0.08 < relative_error(values(without), unrounded)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"betas": (0.0, 0.95), "weight_decay": 5.0},
        {"betas": (0.99, 0.9999), "maximize": True},
        {"eps": 1.0, "lr": torch.tensor(0.02), "foreach": False},
        {"fused": True, "betas": (torch.tensor(0.5), torch.tensor(0.9))},
    ],
)
def test_torchs_arguments_are_followed(options, device):
    start = torch.randn(64, 64, device=device)
    ours, theirs = changes(start, noisy_gradients(start, 12), **{"lr": 0.01} | options)
    assert relative_error(ours, theirs) < 0.12
    assert kept_share(ours, theirs) == pytest.approx(1, abs=0.02)
    first_step = changes(start, noisy_gradients(start, 1), **{"lr": 0.01} | options)
    assert relative_error(*first_step) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"differentiable": True}, "differentiable"),
        ({"lr": -1.0}, "lr"),
        ({"lr": torch.ones(2)}, "lr"),
        ({"eps": float("nan")}, "eps"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"betas": (0.9, 1.0)}, "betas"),
        ({"betas": (0.99, 0.9)}, "betas"),
    ],
)
def test_other_arguments_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        float8.AdamW(mixture(), **options)
    with pytest.raises(ValueError, match=message):
        float8.AdamW([{"params": mixture(), **options}])


def test_the_second_moment_follows_gradients_that_shrink():
    """At beta2 = 0.999, rounding to nearest would keep it where it is, and the late steps would be far too short."""
    late = []
    for adamw in (float8.AdamW, torch.optim.AdamW):
        parameter = nn.Parameter(torch.zeros(1024))
        optimizer, sizes = adamw([parameter], weight_decay=0), torch.linspace(1, 2, 1024)
        train(optimizer, [[sizes * 100]] + [[sizes]] * 699)
        before = values(parameter)
        train(optimizer, [[sizes]])
        late.append(values(parameter) - before)
    assert kept_share(*late) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_gradients_of_any_size_give_no_step_longer_than_the_rate(eps, device):
    gradient = torch.cat([torch.zeros(1), 2.0 ** torch.arange(-149, 60)]).to(device)
    ours, theirs = changes(torch.zeros_like(gradient), [gradient] * 10, lr=1.0, eps=eps, weight_decay=0)
    assert (ours <= 0).all() and ours.min() > -13
    is_usual = gradient > 2.0**-55  # without eps, torch's own steps are inf or NaN where the squares underflow
    assert ((ours / theirs)[is_usual] - 1).abs().max() < 0.3


@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
def test_scales_grow_from_zero_and_beyond_their_start(granularity, device):
    for size in (0.0, 1e-3):
        start = float8.quantize(size * torch.randn(40, 136, device=device), Recipe(granularity))
        ours, theirs = changes(start, noisy_gradients(start, 10), lr=0.1)
        assert relative_error(ours, theirs) < 0.12


def test_a_slice_leaves_the_rest_of_its_blocks_alone():
    whole = float8.quantize(torch.rand(64, 64) + 1, Recipe("tensor"))
    before = values(whole)
    ours, theirs = changes(whole[:20], noisy_gradients(whole[:20], 5), lr=1.0)
    assert relative_error(ours, theirs) < 0.12
    assert_equal(values(whole)[20:], before[20:])


def test_a_slice_of_zeros_takes_whole_steps_however_its_scale_rounds():
    for lr in torch.linspace(0.01, 0.2, 30).tolist():
        zeros = float8.quantize(torch.zeros(8, 16), Recipe("tensor"))
        assert kept_share(*changes(zeros[:3], [torch.ones(3, 16)], lr=lr)) == pytest.approx(1, abs=0.1)


def test_steps_are_not_cut_short_when_the_betas_change():
    moved = []
    for adamw in (float8.AdamW, torch.optim.AdamW):
        parameter, gradients = nn.Parameter(torch.zeros(512)), [[torch.linspace(1, 2, 512)]] * 10
        train(optimizer := adamw([parameter]), gradients)
        optimizer.param_groups[0]["betas"] = (0.9, 0.95)
        train(optimizer, gradients)
        moved.append(values(parameter))
    assert kept_share(*moved) == pytest.approx(1, abs=0.02)


def test_a_rate_of_zero_changes_no_value():
    parameters = [nn.Parameter(make("cpu")) for make in KINDS.values()]
    before = list(map(values, parameters))
    train(float8.AdamW(parameters, lr=0.0), random_steps(parameters, 2))
    assert_equal(list(map(values, parameters)), before)


def test_the_state_takes_three_bytes_for_each_value_and_the_weight_no_more_than_before():
    parameters = mixture()
    sizes, optimizer = [each.nbytes for each in parameters], float8.AdamW(parameters)
    train(optimizer, random_steps(parameters, 1))
    optimizer.load_state_dict(optimizer.state_dict())
    for parameter, size in zip(parameters, sizes, strict=True):
        held = sum(each.untyped_storage().nbytes() for each in optimizer.state[parameter].values())
        assert (held, parameter.nbytes) == (3 * parameter.numel() + 16, size)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.largest_float32 = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operators.add(op.overloadpacket.__name__)
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.itemsize >= 4 and not op.is_view:
            self.largest_float32 = max(self.largest_float32, result.numel())
        return result


def test_a_step_reads_no_value_on_the_host_and_holds_no_wide_copy_of_a_weight():
    parameters = [nn.Parameter(fp8(1024, 1024, granularity="tensor")), *mixture()]
    optimizer = float8.AdamW(parameters, lr=torch.tensor(1e-3))
    for parameter in parameters:
        parameter.grad = torch.ones(parameter.shape, dtype=parameter.dtype)
    with Watcher() as watcher:
        optimizer.step()
    assert watcher.operators.isdisjoint({"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"})
    assert 0 < watcher.largest_float32 <= 2**18


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1e30])
@pytest.mark.parametrize("culprit", [0, 3])
def test_a_step_with_a_bad_gradient_stores_nothing_in_any_parameter(bad, culprit, device):
    parameters = mixture(device)
    optimizer, steps = float8.AdamW(parameters, lr=1.0), random_steps(parameters, 3)
    train(optimizer, steps[:1])
    before = snapshot(optimizer)
    steps[1][culprit].view(-1)[-1] = bad
    train(optimizer, steps[1:2])
    assert_equal(snapshot(optimizer), before)
    train(optimizer, steps[2:])
    assert [int(optimizer.state[each]["step"]) for each in parameters] == [2] * len(parameters)


def test_a_step_whose_rate_is_a_tensor_of_nan_stores_nothing(device):
    optimizer = float8.AdamW(parameters := mixture(device), lr=(lr := torch.tensor(1.0, device=device)))
    train(optimizer, steps := random_steps(parameters, 1))
    before = snapshot(optimizer)
    lr.fill_(torch.nan)
    train(optimizer, steps)
    assert_equal(snapshot(optimizer), before)


def test_a_gradient_scaler_and_large_float16_gradients():
    parameter = nn.Parameter(torch.zeros(64, dtype=torch.float16))
    train(float8.AdamW([parameter], lr=0.5), [[torch.full((64,), 60000.0)]])  # their norm is beyond float16
    assert (parameter == -0.5).all()
    w, scaler = nn.Parameter(fp8(32, 32)), torch.amp.GradScaler("cpu")
    before = values(w)
    scaler.scale(nn.functional.linear(torch.ones(32), w).sum()).backward()
    scaler.step(float8.AdamW([w], lr=0.1, eps=1.0))
    assert (values(w) - before).mean() == pytest.approx(-0.05, rel=0.05)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def test_a_resumed_run_gives_the_same_bytes_whatever_the_random_state(device):
    model = nn.ParameterList(mixture(device))
    optimizer, steps = float8.AdamW(model.parameters()), random_steps(model, 5)
    train(optimizer, steps[:2])
    weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
    duplicate, random_state = copy.deepcopy(optimizer), torch.get_rng_state()
    train(optimizer, steps[2:])
    assert torch.equal(torch.get_rng_state(), random_state)

    resumed_model = nn.ParameterList(mixture(device))
    resumed = float8.AdamW(resumed_model.parameters(), lr=1.0)
    resumed_model.load_state_dict(weights)
    resumed.load_state_dict(state)
    for other in (resumed, duplicate):
        train(other, steps[2:])
        assert_equal(snapshot(other), snapshot(optimizer))
    assert state["state"][0]["step"] == 2  # the loaded tensors are not the ones that train


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    def trained(adamw, *shape):
        optimizer = adamw([nn.Parameter(fp8(*shape))])
        train(optimizer, [[torch.ones(shape)]])
        return optimizer

    optimizer = trained(float8.AdamW, 8, 16)
    before = snapshot(optimizer)
    for other, message in ((trained(torch.optim.AdamW, 8, 16), "exp_avg"), (trained(float8.AdamW, 16, 8), "8, 16")):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other.state_dict())
    assert_equal(snapshot(optimizer), before)


@pytest.mark.parametrize("write", ["copy", "scale", "prune", "data", "cast"])
def test_training_goes_on_from_what_someone_else_has_written(write):
    layer = nn.Linear(128, 128, bias=False)
    w = layer.weight = nn.Parameter(fp8(128, 128))
    optimizer, gradient = float8.AdamW([w], lr=1e-4, weight_decay=0), torch.randn(128, 128).sign()
    train(optimizer, [[gradient]] * 3)
    with torch.no_grad():
        {
            "copy": lambda: w.copy_(fp8(128, 128) * 0.5),
            "scale": lambda: w.mul_(0.01),
            "prune": lambda: w[:64].zero_(),
            "data": lambda: setattr(w, "data", fp8(128, 128, granularity="block")),
            "cast": lambda: layer.bfloat16(),
        }[write]()
    written = values(w)
    train(optimizer, [[gradient]] * 5)
    assert kept_share(values(w) - written, -5e-4 * gradient) == pytest.approx(1, abs=0.1)
    assert ((values(w) - written).abs() <= written.abs() / 7 + 1e-3).all()


def test_a_weight_with_loras_set_is_refused_before_anything_is_written():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))
    float8.quantize_(model)
    model.requires_grad_(True)
    optimizer = float8.AdamW(model.parameters(), lr=0.1)
    float8.set_loras(model, [({"1.lora_A.weight": torch.ones(2, 64), "1.lora_B.weight": torch.ones(64, 2)}, 0.01)])
    steps, before = random_steps(list(model.parameters()), 1), list(map(values, model.parameters()))
    with pytest.raises(RuntimeError, match=r"set_loras\(model, \[\]\)"):
        train(optimizer, steps)
    assert_equal(list(map(values, model.parameters())), before)
    float8.set_loras(model, [])
    base = values(model[1].weight)
    train(optimizer, steps)
    assert kept_share(values(model[1].weight) - base, -0.1 * steps[0][2].sign()) == pytest.approx(1, abs=0.05)


def test_parameters_that_it_cannot_step_are_refused_before_anything_is_written():
    for dtype, is_sparse, message in ((torch.float64, False, "float64"), (torch.float32, True, "sparse")):
        first, second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4, dtype=dtype))
        first.grad, second.grad = torch.ones(4), second.detach().to_sparse() if is_sparse else second.detach().clone()
        with pytest.raises(TypeError, match=message):
            float8.AdamW([first, second]).step()
        assert (first == 1).all()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("fault", ["twice", "share memory", "finite"])
def test_a_repeated_parameter_shared_scales_or_a_rate_of_nan_are_refused_before_anything_is_written(fault):
    first, w = nn.Parameter(torch.ones(4)), fp8(2, 8, 16, granularity="tensor")
    if fault == "share memory":
        w = Float8Tensor(w.qdata, w.scale[:1].expand(2, 1, 1), w.recipe)
    second, before = nn.Parameter(w), values(w)
    optimizer = float8.AdamW([{"params": [first]}, {"params": [second, second] if fault == "twice" else [second]}])
    if fault == "finite":
        optimizer.param_groups[1]["lr"] = torch.nan
    first.grad, second.grad = torch.ones(4), torch.ones(w.shape, dtype=w.dtype)
    with pytest.raises(ValueError, match=fault):
        optimizer.step()
    assert_equal([values(first), values(second)], [torch.ones(4), before])


@pytest.mark.parametrize("kind", ["row", "bfloat16"])
def test_autograd_notices_a_step(kind):
    w = nn.Parameter(KINDS[kind]("cpu"))
    loss = nn.functional.linear(torch.ones(160, dtype=w.dtype, requires_grad=True), w).sum()
    train(float8.AdamW([w]), [[torch.ones(w.shape)]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_groups_a_scheduler_clipping_accumulation_and_a_closure():
    """OneCycleLR changes beta1 as well as the rate. The last bias gets its first gradient late."""
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))
    float8.quantize_(model, Recipe(activations="none"))
    dense = copy.deepcopy(model)
    float8.dequantize_(dense)
    before, x, y = list(map(values, model.parameters())), torch.randn(2, 64, 64), torch.randn(2, 64, 64)
    for each, adamw in ((model.requires_grad_(True), float8.AdamW), (dense, torch.optim.AdamW)):
        optimizer = adamw([{"params": each[0].parameters(), "weight_decay": 3.0}, {"params": each[2].parameters()}])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.003], total_steps=12)

        def closure(each=each):
            for inputs, targets in zip(x, y, strict=True):
                (loss := (each(inputs) - targets).square().mean()).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            return loss

        for step in range(12):
            each[2].bias.requires_grad_(step > 3)
            assert optimizer.step(closure) > 0
            optimizer.zero_grad()
            scheduler.step()
    for ours, theirs, start in zip(model.parameters(), dense.parameters(), before, strict=True):
        assert kept_share(values(ours) - start, values(theirs) - start) == pytest.approx(1, abs=0.05)


def test_a_compiled_step_gives_the_same_bytes(fresh_compiler):
    eager = float8.AdamW(mixture())
    compiled = copy.deepcopy(eager)
    compiled.step = torch.compile(compiled.step, backend="eager")
    steps = random_steps(eager.param_groups[0]["params"], 2)
    for optimizer in (eager, compiled):
        train(optimizer, steps)
    assert_equal(snapshot(compiled), snapshot(eager))


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["row", "tensor", "block", (1, 32)])
@pytest.mark.parametrize("dtype", DENSE_DTYPES)
def test_the_kernel_takes_real_weights(granularity, dtype):
    w = weight(2, 300, 14336, granularity=granularity, device="cuda")
    state = tuple(torch.zeros(w.shape, dtype=torch.uint8, device="cuda") for _ in range(3))
    numbers = torch.zeros(len(Coefficients._fields), device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    call = AdamWStep(w.qdata, w.scale, w._block, state[0].to(dtype), state, *numbers)
    assert ADAMW.explain(call).kernel == "cuda_adamw"


@pytest.mark.gpu
def test_the_host_never_waits_and_a_graph_replays_the_steps():
    eager = float8.AdamW(mixture("cuda"), lr=torch.tensor(1e-2, device="cuda"), capturable=True)
    captured, (step,) = copy.deepcopy(eager), random_steps(eager.param_groups[0]["params"], 1)
    train(captured, [step])  # the kernels prove themselves here
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(eager, [step] * 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        graph.replay()
    assert_equal(snapshot(captured), snapshot(eager))
