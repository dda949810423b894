"""A diffusion transformer whose blocks have the shapes of Flux's single-stream blocks, and its sampler."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, STEPS = 3072, 24, 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 3 * WIDTH)
        self.expand = nn.Linear(WIDTH, 7 * WIDTH)  # q, k, v and the MLP's input
        self.reduce = nn.Linear(5 * WIDTH, WIDTH)

    def forward(self, x, condition):
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, -1)
        qkv, mlp = self.expand(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift).split((3 * WIDTH, 4 * WIDTH), -1)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:]), v)
        joined = torch.cat((attended.transpose(1, 2).flatten(2), F.gelu(mlp, approximate="tanh")), -1)
        return x + gate * self.reduce(joined)


class Denoiser(nn.Module):
    WIDTH = WIDTH

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.register_buffer("frequencies", torch.logspace(0, 3, WIDTH, dtype=torch.float32))

    def condition(self, time):
        return (4 * torch.sin(time * self.frequencies)).to(torch.bfloat16)[None, None]

    def forward(self, x, time):
        """The velocity is only what the blocks add, so that the noise passing through cannot hide their errors."""
        hidden, condition = x, self.condition(time)
        for block in self.blocks:
            hidden = block(hidden, condition)
        return F.layer_norm(hidden - x, (WIDTH,))


def sample(model, noise):
    x = noise.float()
    for step in range(STEPS):
        x = x - model(x.to(noise.dtype), 1 - step / STEPS) / STEPS
    return x


def lora_for(block, rank=16):
    """An adapter of about 1% of each weight's norm, by the weight's name."""

    def adapter(n, k):
        up, down = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((n, rank), (rank, k)))
        return up, down, 0.01 / (3 * k * rank) ** 0.5

    return {name: adapter(*p.shape) for name, p in block.named_parameters() if p.ndim == 2}
