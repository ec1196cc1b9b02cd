"""LoRA (Hu et al. 2022): a frozen linear layer W becomes W + B A, and only A and B are trained.

    lora.inject(model.blocks[6:], rank=32)   # then train as usual
    lora.merge(model)                        # plain nn.Linear layers again, with B A folded in

The paper gives only the rank and the blocks. Not from the paper: attention layers only,
alpha = rank (a scale of 1), and no dropout.

Part 1 has the definition, `LoRA`. `inject` installs Part 2's `FastLoRA`, which gives the same
output and gradients in less time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- Part 1: the definition ----------------------------------------------------------------------

LAYERS = ("attn.qkv", "attn.proj")


class LoRA(nn.Module):
    """y = x W' + b + x A' B', with A (rank, in) and B (out, rank). `base` holds W and b."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        # A has nn.Linear's initialisation, drawn on the CPU so that it is equal on every device.
        bound = base.in_features**-0.5
        A = torch.empty(rank, base.in_features).uniform_(-bound, bound)
        B = torch.zeros(base.out_features, rank)  # training starts at the base model
        self.A = nn.Parameter(A.to(base.weight))
        self.B = nn.Parameter(B.to(base.weight))

    def forward(self, x: Tensor) -> Tensor:  # (..., in) -> (..., out)
        return self.base(x) + x @ self.A.T @ self.B.T

    @property
    def weight(self) -> Tensor:
        """W + B A, outside autocast: rounding W to 16 bits first would lose a small update."""
        with torch.autocast(self.A.device.type, enabled=False):
            return torch.addmm(self.base.weight, self.B, self.A)

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


def inject(model: nn.Module, rank: int, linear: Callable[..., Tensor] = F.linear) -> None:
    """Add LoRA, in its fast form, to every nn.Linear of `model` whose name ends in one of LAYERS.

    `linear` is F.linear, or a faster equivalent.
    """
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and name.endswith(LAYERS):
            model.set_submodule(name, FastLoRA(layer, rank, linear))


def merge(model: nn.Module) -> None:
    """Replace every LoRA layer by its base layer with weight W + B A. Tensor W is not modified."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoRA):
            layer.base.weight = nn.Parameter(layer.weight.detach(), requires_grad=False)
            model.set_submodule(name, layer.base)


# ---- Part 2: the fast path -----------------------------------------------------------------------
#
# The forward pass is one matrix multiplication, y = x (W + B A)' + b. The gradients of A and B
# come from rank-r multiplications, and never from the full gradient of W + B A:
#
#     dx = dy (W + B A)        dA = (dy B)' x        dB = dy' (x A')


class FastLoRA(LoRA):
    """`LoRA`, computed with the merged weight. `linear` is F.linear, or a faster equivalent."""

    def __init__(
        self, base: nn.Linear, rank: int, linear: Callable[..., Tensor] = F.linear
    ) -> None:
        super().__init__(base, rank)
        self.linear = linear
        self.cached_weight: Tensor | None = None

    @torch.no_grad()
    def compute_merged_weight(self) -> Tensor:
        """W + B A as a constant, in the precision of the forward pass."""
        device_type = self.A.device.type
        if torch.is_autocast_enabled(device_type):
            return self.weight.to(torch.get_autocast_dtype(device_type))
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        W = self.cached_weight
        if W is None:
            W = self.compute_merged_weight()
        return _LoRALinearFunction.apply(x.to(W.dtype), W, self.bias, self.A, self.B, self.linear)


class _LoRALinearFunction(torch.autograd.Function):
    """Its argument W is the merged weight."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        W: Tensor,
        bias: Tensor | None,
        A: Tensor,
        B: Tensor,
        linear: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(x, W, A, B)
        ctx.linear = linear
        return linear(x, W, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, W, A, B = ctx.saved_tensors
        dx = ctx.linear(dy, W.T) if ctx.needs_input_grad[0] else None
        x = x.reshape(-1, W.shape[1])  # (rows, in)
        dy = dy.reshape(-1, W.shape[0])  # (rows, out)
        dA = (dy @ B.to(W.dtype)).T @ x  # (rank, in)
        dB = dy.T @ (x @ A.to(W.dtype).T)  # (out, rank)
        return dx, None, None, dA.to(A.dtype), dB.to(B.dtype), None


@contextmanager
def cache_merged_weights(model: nn.Module) -> Iterator[None]:
    """Compute W + B A once for all forward passes in the block, such as the chunks of a batch."""
    layers = [layer for layer in model.modules() if isinstance(layer, FastLoRA)]
    uncached_layers = [layer for layer in layers if layer.cached_weight is None]
    try:
        for layer in uncached_layers:
            layer.cached_weight = layer.compute_merged_weight()
        yield
    finally:
        for layer in uncached_layers:
            layer.cached_weight = None
