"""One vision transformer for pathology encoders, loaded from timm and Hugging Face checkpoints.

    encoder = vit.load("uni")                      # a preset, a hub id, a directory or a file
    encoder = vit.load("uni", weights="uni.bin")   # a preset's architecture with local weights
    z = encoder(x)                                 # normalised (n, 3, H, W) -> (n, d)
    z = encoder(encoder.normalise(encoder.pixels(pil_image)[None]))

Part 1 is the model. Part 2 holds the fast paths, each equal to a plain torch operation up to
rounding. Part 3 lists the presets, and Part 4 loads and saves checkpoints.

In shapes, n is the batch size, T the token count and d the size of the embedding.
"""

import argparse
import hashlib
import json
import math
import pickle
import re
import warnings
import zipfile
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, FunctionCtx

# ---- Part 1: the model. Parameters have timm's names. --------------------------------------------

CONCH_EMBEDDING_SIZE = 768
CONCH_POOLER_HEAD_COUNT = 8
CONCH_NORM_EPS = 1e-5
CONCH_GRID_SIZE = 14  # CONCH resamples its position embedding from a 14 x 14 grid
CONCH_GRID_OFFSET = 0.1  # added to the output size, so that rounding down cannot drop a row


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or matched to an architecture."""


@dataclass(frozen=True)
class Spec:
    """An encoder's architecture and image preprocessing. Saved runs store these field names."""

    width: int  # size of a token
    depth: int  # number of blocks
    heads: int  # number of attention heads
    patch: int  # side of the image area that becomes one token, in pixels
    hidden: int  # hidden size of the MLP
    act: str  # activation of the MLP: gelu | swiglu
    registers: int  # number of register tokens
    positions: int  # number of rows in the stored position embedding
    pool: str = "cls"  # cls | cls+mean | mean (timm's "avg") | conch
    layer_scale: bool = True
    qkv_bias: bool = True
    eps: float = 1e-6  # of LayerNorm
    # Resampling of the position embedding: antialias (timm) | plain (Hugging Face) | conch
    resample: str = "antialias"
    size: int = 224  # side of the model's input, in pixels
    resize: int = 224  # shorter side of the image before the centre crop, in pixels
    # Rounding of the crop offset: round (torchvision) | floor (Hugging Face).
    # squash resizes both sides to `resize`, ignoring the aspect ratio.
    crop: str = "round"
    interpolation: str = "bilinear"  # of the image: bilinear | bicubic
    mean: tuple[float, ...] | None = (0.485, 0.456, 0.406)  # per RGB channel; None if unknown
    std: tuple[float, ...] | None = (0.229, 0.224, 0.225)
    microns: float = 128  # side of a slide patch; 128 is 256 pixels at 20x


class Linear(nn.Linear):
    """nn.Linear, computed by `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    """nn.LayerNorm that keeps x's dtype, where autocast would copy x to fp32. It sums in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            weight = self.weight.to(x.dtype)
            bias = self.bias.to(x.dtype)
            return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = Linear(spec.width, 3 * spec.width, bias=spec.qkv_bias)
        self.proj = Linear(spec.width, spec.width)

    def forward(self, x: Tensor) -> Tensor:  # (n, T, width) -> (n, T, width)
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1))  # (n, T, 3, heads, head_size)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # (n, heads, T, head_size)
        y = compute_attention(q, k, v)
        return self.proj(y.transpose(1, 2).flatten(2))

    def forward_class_token(self, x: Tensor) -> Tensor:  # (n, T, width) -> (n, 1, width)
        """Compute forward(x)[:, :1] from the class token's query alone."""
        W_q, W_k, W_v = self.qkv.weight.chunk(3)
        # The key bias adds a constant to all scores, which softmax ignores. The attention weights
        # sum to 1, so the value bias can be added after pooling.
        b_q, _, b_v = (0, 0, 0) if self.qkv.bias is None else self.qkv.bias.chunk(3)
        q = (x[:, 0] @ W_q.T + b_q).unflatten(1, (self.heads, -1))  # (n, heads, head_size)
        y = compute_single_query_attention(q, x, W_k, W_v) + b_v  # (n, width)
        return self.proj(y)[:, None]


class MLP(nn.Module):
    """Two linear layers with GELU or SwiGLU between them."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.gated = spec.act == "swiglu"
        self.fc1 = Linear(spec.width, 2 * spec.hidden if self.gated else spec.hidden)
        self.fc2 = Linear(spec.hidden, spec.width)

    def forward(self, x: Tensor) -> Tensor:  # (n, T, width) -> (n, T, width)
        if self.gated:
            gate, value = self.fc1(x).chunk(2, -1)
            return self.fc2(F.silu(gate) * value)
        return self.fc2(apply_linear_gelu(self.fc1, x))


class Residual(nn.Module):
    """The residual connection x + y, or x + gamma * y with LayerScale."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(spec.width)) if spec.layer_scale else None

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.gamma is None:
            return x + y
        return torch.addcmul(x, y, self.gamma.to(x.dtype))


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.norm1 = LayerNorm(spec.width, spec.eps)
        self.attn = Attention(spec)
        self.ls1 = Residual(spec)
        self.norm2 = LayerNorm(spec.width, spec.eps)
        self.mlp = MLP(spec)
        self.ls2 = Residual(spec)

    def forward(self, x: Tensor, only_class_token: bool = False) -> Tensor:
        """Map tokens (n, T, width) to (n, T, width), or (n, 1, width) with `only_class_token`."""
        if only_class_token:
            x = self.ls1(x[:, :1], self.attn.forward_class_token(self.norm1(x)))
        else:
            x = self.ls1(x, self.attn(self.norm1(x)))
        return self.ls2(x, self.mlp(self.norm2(x)))


class ConchPooler(nn.Module):
    """CONCH's attention pooling: one learned query attends over all tokens."""

    def __init__(self, width: int, d: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, d))
        self.ln_q = nn.LayerNorm(d, CONCH_NORM_EPS)
        self.ln_k = nn.LayerNorm(width, CONCH_NORM_EPS)
        self.to_q = nn.Linear(d, d, bias=False)
        self.to_out = nn.Linear(d, d, bias=False)
        self.to_kv = nn.Linear(width, 2 * d, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # (n, T, width) -> (n, d)
        q = self.to_q(self.ln_q(self.query)).view(1, CONCH_POOLER_HEAD_COUNT, -1)
        q = q.expand(len(x), -1, -1)  # (n, heads, head_size)
        x = self.ln_k(x)
        W_k, W_v = self.to_kv.weight.chunk(2)
        return self.to_out(compute_single_query_attention(q, x, W_k, W_v))


class ViT(nn.Module):
    """The encoder that `spec` describes. Use `load` to build one with pretrained weights.

    The forward pass has two halves, so that the output of a frozen first half can be cached.

    Attributes:
        spec: The architecture and preprocessing.
        d: The size of the embedding.
        half_depth: The number of blocks in `first_half`.
        file: The checkpoint's path, which `load` sets.
    """

    file: Path

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.half_depth = spec.depth // 2
        if spec.pool == "cls+mean":
            self.d = 2 * spec.width
        elif spec.pool == "conch":
            self.d = CONCH_EMBEDDING_SIZE
        else:
            self.d = spec.width

        projection = nn.Conv2d(3, spec.width, kernel_size=spec.patch, stride=spec.patch)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, spec.width))
        self.reg_token = (
            nn.Parameter(torch.zeros(1, spec.registers, spec.width)) if spec.registers else None
        )
        self.pos_embed = nn.Parameter(torch.zeros(1, spec.positions, spec.width))
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))
        if spec.pool == "mean":
            self.fc_norm = nn.LayerNorm(spec.width, spec.eps)
        else:
            self.norm = nn.LayerNorm(spec.width, spec.eps)
        if spec.pool == "conch":
            self.attn_pool_contrast = ConchPooler(spec.width, self.d)
            self.ln_contrast = nn.LayerNorm(self.d, CONCH_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:  # normalised (n, 3, H, W) -> (n, d)
        return self.second_half(self.first_half(x))

    def first_half(self, x: Tensor) -> Tensor:
        """Map normalised images x (n, 3, H, W) to the tokens (n, T, width) after `half_depth`.

        Raises:
            ValueError: x is not 4-dimensional, or H or W is not a multiple of `spec.patch`.
        """
        patch = self.spec.patch
        if x.ndim != 4 or x.shape[2] % patch or x.shape[3] % patch:
            raise ValueError(
                f"x must have shape (n, 3, H, W) with H and W a multiple of {patch}, "
                f"got {tuple(x.shape)}"
            )
        x = self._embed_patches(x)
        for block in self.blocks[: self.half_depth]:
            x = block(x)
        return x

    def second_half(self, x: Tensor, residual_dtype: torch.dtype | None = None) -> Tensor:
        """Map the tokens x (n, T, width) from `first_half` to embeddings (n, d).

        `residual_dtype` is the tokens' dtype before the last block. It defaults to the parameters'
        dtype, which the last block always receives.
        """
        parameter_dtype = self.pos_embed.dtype
        x = x.to(residual_dtype or parameter_dtype)
        for block in self.blocks[self.half_depth : -1]:
            x = block(x)
        x = self.blocks[-1](x.to(parameter_dtype), only_class_token=self.spec.pool == "cls")
        return self._pool_tokens(x)

    def _embed_patches(self, x: Tensor) -> Tensor:  # (n, 3, H, W) -> (n, T, width)
        """Build the token sequence: the prefix (class token, then registers), then the patches."""
        grid = self.patch_embed["proj"](x)  # (n, width, H / patch, W / patch)
        prefix: Tensor = self.cls_token
        if self.reg_token is not None:
            prefix = torch.cat([self.cls_token, self.reg_token], 1)
        prefix_positions, patch_positions = self.resample_position_embedding(*grid.shape[2:])
        padding = prefix.shape[1] - prefix_positions.shape[1]  # tokens with no position embedding
        prefix = prefix + F.pad(prefix_positions, (0, 0, 0, padding))
        prefix = prefix.expand(grid.shape[0], -1, -1)
        patches = grid.flatten(2).mT + patch_positions
        return torch.cat([prefix, patches], 1)

    def _pool_tokens(self, x: Tensor) -> Tensor:  # (n, T, width) -> (n, d)
        patch_start = 1 + self.spec.registers
        if self.spec.pool == "mean":
            return self.fc_norm(x[:, patch_start:].mean(1))
        x = self.norm(x)
        if self.spec.pool == "conch":
            return self.ln_contrast(self.attn_pool_contrast(x))
        if self.spec.pool == "cls":
            return x[:, 0]
        return torch.cat([x[:, 0], x[:, patch_start:].mean(1)], 1)

    def resample_position_embedding(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Resample `pos_embed` for a grid of `rows` x `columns` patches.

        Returns:
            The prefix tokens' embedding (1, P, width), where P is 0, 1 or 1 + `spec.registers`,
            and the patches' embedding (1, rows * columns, width).
        """
        method = self.spec.resample
        grid_size = math.isqrt(self.spec.positions)
        patch_count = grid_size * grid_size
        prefix_positions = self.pos_embed[:, :-patch_count]
        grid = self.pos_embed[:, -patch_count:].mT.unflatten(2, (grid_size, grid_size)).float()
        grid = _move_to_interpolation_device(grid)  # (1, width, grid_size, grid_size)
        if method == "conch" and grid_size != CONCH_GRID_SIZE:
            grid_size = CONCH_GRID_SIZE
            grid = F.interpolate(grid, (grid_size, grid_size), mode="bilinear")
        if (rows, columns) != (grid_size, grid_size):
            if method == "conch":
                row_scale = (rows + CONCH_GRID_OFFSET) / grid_size
                column_scale = (columns + CONCH_GRID_OFFSET) / grid_size
                grid = F.interpolate(grid, scale_factor=(row_scale, column_scale), mode="bicubic")
            else:
                antialias = method == "antialias"
                grid = F.interpolate(grid, (rows, columns), mode="bicubic", antialias=antialias)
        return prefix_positions, grid.flatten(2).mT.to(self.pos_embed)

    def pixels(self, image: Image.Image) -> Tensor:
        """Resize and crop an RGB `image` as `spec` prescribes. Returns uint8 (3, size, size)."""
        resize = self.spec.resize
        if self.spec.crop == "squash":
            size = (resize, resize)
        else:
            shorter_side = min(image.size)
            size = (resize * image.width // shorter_side, resize * image.height // shorter_side)
        image = image.resize(size, Image.Resampling[self.spec.interpolation.upper()])
        return self.crop_centre(torch.from_numpy(np.array(image)).permute(2, 0, 1))

    def crop_centre(self, x: Tensor) -> Tensor:
        """Crop resized images x (..., H, W) to (..., size, size), where size is `spec.size`."""
        size = self.spec.size
        round_offset = round if self.spec.crop == "round" else math.floor
        top = round_offset((x.shape[-2] - size) / 2)
        left = round_offset((x.shape[-1] - size) / 2)
        return x[..., top : top + size, left : left + size]

    def normalise(self, x: Tensor) -> Tensor:
        """Convert uint8 images x (n, 3, H, W) to the model's input, (x / 255 - mean) / std.

        Raises:
            CheckpointError: `spec.mean` or `spec.std` is None.
        """
        if self.spec.mean is None or self.spec.std is None:
            raise CheckpointError(
                "the checkpoint does not specify the image mean and std. Put its "
                "preprocessor_config.json in the same directory, or pass the values, as in "
                """--spec '{"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5], "resize": 224}'"""
            )
        statistics = _copy_to_device(torch.tensor([self.spec.mean, self.spec.std]), x.device)
        mean, std = statistics[..., None, None]  # each (3, 1, 1)
        return (x / 255).sub_(mean).div_(std)


# ---- Part 2: the fast paths. All code that depends on the hardware is here. ----------------------

AVX512 = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def linear(x: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute F.linear(x, W, bias), for x (..., in), W (out, in) and bias (out,).

    Frozen fp32 weights on a CPU go through oneDNN, because torch's default matrix multiplication
    does not use AVX-512 on AMD processors.
    """
    if _can_use_onednn_linear(x, W, bias):
        return _OneDNNLinearFunction.apply(x, W, bias)
    return F.linear(x, W, bias)


def _is_capturing_graph() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _can_use_onednn_linear(x: Tensor, W: Tensor, bias: Tensor | None) -> bool:
    if not AVX512 or _is_capturing_graph() or torch.is_autocast_enabled("cpu"):
        return False
    is_trainable = W.requires_grad or (bias is not None and bias.requires_grad)
    if is_trainable and torch.is_grad_enabled():
        return False
    return x.is_cpu and x.dtype == W.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)


class _OneDNNLinearFunction(torch.autograd.Function):
    """oneDNN's linear layer, with a gradient for x only."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, W: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(W)
        return torch.ops.mkldnn._linear_pointwise(x, W, bias, "none", [], "")

    @staticmethod
    def backward(ctx: BackwardCFunction, dy: Tensor) -> tuple[Tensor, None, None]:
        (W,) = ctx.saved_tensors
        return linear(dy, W.T), None, None


def apply_linear_gelu(layer: nn.Linear, x: Tensor) -> Tensor:
    """Compute F.gelu(layer(x)). For bf16 inference on a CPU, oneDNN fuses the two operations."""
    is_eager_inference = not (torch.is_grad_enabled() or _is_capturing_graph())
    if AVX512 and x.is_cpu and layer.weight.dtype == torch.bfloat16 and is_eager_inference:
        x = x.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "gelu", [], "none")
    return F.gelu(layer(x))


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute softmax(q k' / sqrt(head_size)) v. All shapes are (n, heads, T, head_size)."""
    if q.is_cpu and q.dtype == torch.bfloat16:  # torch's fused kernel takes over twice as long
        scores = (q * q.shape[-1] ** -0.5) @ k.mT  # (n, heads, T, T)
        return scores.softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


def compute_single_query_attention(q: Tensor, x: Tensor, W_k: Tensor, W_v: Tensor) -> Tensor:
    """Compute the attention of one query over all tokens, without computing keys or values.

    A score is q . (W_k x_t) = (W_k' q) . x_t, and the output is
    sum_t a_t W_v x_t = W_v sum_t a_t x_t, so each weight matrix is applied once, not T times.

    Args:
        q: The query, (n, heads, head_size).
        x: The tokens, (n, T, width).
        W_k: The key weights, (heads * head_size, width).
        W_v: The value weights, (heads * head_size, width).

    Returns:
        The concatenated outputs of the heads, (n, heads * head_size).
    """
    _, heads, head_size = q.shape
    q = q * head_size**-0.5
    projected_query = torch.einsum("nhe,hed->nhd", q, W_k.view(heads, head_size, -1))
    with torch.autocast(x.device.type, enabled=False):  # do not round the scores to 16 bits
        scores = projected_query.to(x.dtype) @ x.mT  # (n, heads, T)
        pooled = scores.softmax(-1) @ x  # (n, heads, width)
    return torch.einsum("nhd,hed->nhe", pooled, W_v.view(heads, head_size, -1)).flatten(1)


def _move_to_interpolation_device(x: Tensor) -> Tensor:
    """Move x from MPS to the CPU, because MPS lacks some modes of F.interpolate."""
    return x.cpu() if x.is_mps else x


def _copy_to_device(x: Tensor, device: torch.device) -> Tensor:
    """Compute x.to(device), without a host synchronisation on CUDA."""
    return x.to(device, non_blocking=device.type == "cuda")


# ---- Part 3: the presets -------------------------------------------------------------------------

SAFETENSORS_FILENAME = "model.safetensors"
PYTORCH_FILENAME = "pytorch_model.bin"
CONCH_FILENAME = "pytorch_model_vision.bin"


class Preset(NamedTuple):
    """A published encoder: its Hugging Face repository, its weights file and its architecture."""

    hub_id: str
    filename: str
    spec: Spec


# fmt: off
_VIT_SMALL = Spec(
    width=384, depth=12, heads=6, patch=16, hidden=1536, act="gelu", registers=0, positions=197
)
_VIT_BASE = replace(_VIT_SMALL, width=768, heads=12, hidden=3072)
_VIT_LARGE = replace(_VIT_SMALL, width=1024, depth=24, heads=16, hidden=4096)
_VIT_GIANT = Spec(
    width=1536, depth=40, heads=24, patch=14, hidden=4096, act="swiglu", registers=0, positions=197
)
_VIRCHOW = Spec(
    width=1280, depth=32, heads=16, patch=14, hidden=3416, act="swiglu", registers=0, positions=257,
    pool="cls+mean", interpolation="bicubic", microns=112,
)
_H_OPTIMUS = replace(
    _VIT_GIANT, registers=4, positions=256, microns=112,
    mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517),
)
_HIBOU = Spec(
    width=768, depth=12, heads=12, patch=14, hidden=2048, act="swiglu", registers=4, positions=257,
    interpolation="bicubic", microns=112, mean=(0.7068, 0.5755, 0.722), std=(0.195, 0.2316, 0.1816),
)
_MIDNIGHT = replace(
    _VIT_GIANT, positions=1370, pool="cls+mean", resample="plain", microns=112,
    mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5),
)
# fmt: on

PRESETS = {
    "uni": Preset("MahmoodLab/UNI", PYTORCH_FILENAME, _VIT_LARGE),
    "conch-v1.5": Preset(
        "MahmoodLab/conchv1_5",
        CONCH_FILENAME,
        replace(_VIT_LARGE, pool="conch", resample="conch", size=448, resize=448, microns=256),
    ),
    "uni2-h": Preset(
        "MahmoodLab/UNI2-h",
        PYTORCH_FILENAME,
        replace(_VIT_GIANT, depth=24, registers=8, positions=256),
    ),
    "virchow": Preset("paige-ai/Virchow", SAFETENSORS_FILENAME, _VIRCHOW),
    "virchow2": Preset(
        "paige-ai/Virchow2", SAFETENSORS_FILENAME, replace(_VIRCHOW, registers=4, positions=261)
    ),
    "h-optimus-0": Preset("bioptimus/H-optimus-0", PYTORCH_FILENAME, _H_OPTIMUS),
    "h-optimus-1": Preset("bioptimus/H-optimus-1", SAFETENSORS_FILENAME, _H_OPTIMUS),
    "gigapath": Preset(
        "prov-gigapath/prov-gigapath",
        PYTORCH_FILENAME,
        replace(_VIT_GIANT, patch=16, resize=256, interpolation="bicubic"),
    ),
    "phikon": Preset(
        "owkin/phikon",
        SAFETENSORS_FILENAME,
        replace(_VIT_BASE, layer_scale=False, eps=1e-12, resample="plain", microns=112),
    ),
    "phikon-v2": Preset(
        "owkin/phikon-v2", SAFETENSORS_FILENAME, replace(_VIT_LARGE, resample="plain", microns=112)
    ),
    "midnight": Preset("kaiko-ai/midnight", SAFETENSORS_FILENAME, _MIDNIGHT),
    "hibou-b": Preset("histai/hibou-b", SAFETENSORS_FILENAME, _HIBOU),
    "hibou-l": Preset(
        "histai/hibou-L",
        SAFETENSORS_FILENAME,
        replace(_HIBOU, width=1024, depth=24, heads=16, hidden=2736),
    ),
    "dino-s": Preset(
        "timm/vit_small_patch16_224.dino",
        SAFETENSORS_FILENAME,
        replace(_VIT_SMALL, layer_scale=False, resize=248, interpolation="bicubic"),
    ),
}

# ---- Part 4: the loader --------------------------------------------------------------------------

JsonObject = dict[str, Any]  # a parsed config file, or fields of Spec before validation
StateDict = dict[str, Tensor]

CONFIG_FILENAME = "config.json"
PREPROCESSOR_FILENAME = "preprocessor_config.json"
SPEC_METADATA_KEY = "vit_spec"  # in the header of a safetensors file that `save` wrote


def load(
    name: str | Path,
    weights: str | Path | None = None,
    img_size: int | None = None,
    spec: Spec | None = None,
    **spec_fields: object,
) -> ViT:
    """Load a frozen fp32 encoder on the CPU, in evaluation mode.

    Args:
        name: A key of PRESETS, a Hugging Face hub id, or a local directory or file.
        weights: A local file or directory to read the weights from. `name` then gives only the
            architecture.
        img_size: The input's side in pixels, if not the checkpoint's. The field of view is kept.
        spec: The whole architecture, in place of the preset's or the checkpoint's.
        **spec_fields: Fields of Spec, which override every other source.

    Raises:
        CheckpointError: The checkpoint cannot be found, downloaded or read; a field of Spec is
            unknown or invalid; or a tensor is missing, unexpected or has the wrong shape.
    """
    name = str(name)
    preset = _find_preset(name)
    if weights:
        file = _find_weights_file(Path(weights))
    elif preset is None and Path(name).exists():
        file = _find_weights_file(Path(name))
    else:
        file = _download_checkpoint(name, preset)
    checkpoint = _read_checkpoint(file)
    state = _convert_checkpoint(checkpoint, file)

    if spec:
        known_fields = asdict(spec)
    elif preset:
        known_fields = _infer_preset_spec(name, preset, file, checkpoint, state)
    else:
        config_directory = _find_config_directory(name) if weights else file.parent
        known_fields = _infer_spec(config_directory, file, state)
    spec = _build_spec(known_fields | spec_fields, img_size, name)

    with torch.device("meta"):
        encoder = ViT(spec)
    _validate_tensors(encoder.state_dict(), state, checkpoint, file)
    encoder.load_state_dict(state, assign=True)  # use the memory-mapped tensors without a copy
    encoder.file = file
    return encoder.requires_grad_(False).eval()


def validate_source(name: str, weights: str | None = None) -> None:
    """Raise CheckpointError if `load` could not find these weights. It downloads nothing."""
    if _find_preset(name) is None and not Path(name).exists():
        _validate_hub_id(name)
    if weights:
        _find_weights_file(Path(weights))


def save(encoder: ViT, path: str | Path) -> None:
    """Write `encoder` to the safetensors file `path`, with the tensor names of `encoder.file`.

    Tensors that the encoder does not use are copied from `encoder.file`, and the header stores
    `encoder.spec`. LoRA layers must be merged first.

    Raises:
        CheckpointError: `encoder.file` is corrupt.
    """
    checkpoint = _read_checkpoint(encoder.file)
    state = encoder.state_dict()
    for key, (internal_name, qkv_index) in map_checkpoint_names(encoder).items():
        if re.fullmatch(UNUSED_TENSOR_PATTERN, internal_name):
            continue
        tensor = state[internal_name]
        if qkv_index is not None:
            tensor = tensor.chunk(3)[qkv_index].clone()
        checkpoint[key] = tensor.cpu().contiguous()
    metadata = {"format": "pt", SPEC_METADATA_KEY: json.dumps(asdict(encoder.spec))}
    save_file(checkpoint, path, metadata)


def hash_weights(encoder: nn.Module) -> str:
    """Return the hexadecimal SHA-256 of `encoder`'s state dict, which no file format affects."""
    digest = hashlib.sha256()
    for key, tensor in sorted(encoder.state_dict().items()):
        digest.update(key.encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def map_checkpoint_names(encoder: ViT) -> dict[str, tuple[str, int | None]]:
    """Map each tensor name in `encoder.file` to (internal_name, qkv_index).

    `internal_name` is the key in `encoder.state_dict()`. `qkv_index` is 0, 1 or 2 for a query, key
    or value tensor that the checkpoint stores separately, and None for any other tensor.

    Raises:
        CheckpointError: `encoder.file` is corrupt.
    """
    return {key: _convert_tensor_name(key) for key in _read_checkpoint(encoder.file)}


# -- Finding and downloading files --

# In order of preference. TITAN's directory holds CONCH, and another model in model.safetensors.
LOCAL_WEIGHTS_FILENAMES = (
    CONCH_FILENAME,
    "conch_v1_5_pytorch_model.bin",
    SAFETENSORS_FILENAME,
    PYTORCH_FILENAME,
)
DOWNLOAD_HINT = (
    "For local weights, pass --weights FILE. "
    "Presets that need no approval: dino-s, phikon, phikon-v2."
)


def _find_preset(name: str) -> Preset | None:
    """Return the preset whose key or hub id is `name`, ignoring case."""
    for key, preset in PRESETS.items():
        if name.lower() in (key, preset.hub_id.lower()):
            return preset
    return None


def _find_weights_file(path: Path) -> Path:
    """Return `path` if it is a file, or else the weights file in that directory."""
    if path.is_file():
        return path
    for filename in LOCAL_WEIGHTS_FILENAMES:
        if (path / filename).is_file():
            return path / filename
    raise CheckpointError(
        f"no weights at {path}: expected a file, or a directory with {SAFETENSORS_FILENAME} or "
        f"{PYTORCH_FILENAME} (sharded checkpoints are not supported)"
    )


def _find_config_directory(name: str) -> Path:
    """Return the directory with the config files of a local path or hub id, without its weights."""
    path = Path(name)
    if path.exists():
        return path if path.is_dir() else path.parent
    _validate_hub_id(name)
    config_file = _download_first_available(name, [CONFIG_FILENAME])
    _download_configs(name)
    return config_file.parent


def _validate_hub_id(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.endswith((".bin", ".safetensors")):
        raise CheckpointError(
            f"model {name!r} is not a file, directory, hub id or preset. "
            f"Presets: {', '.join(PRESETS)}"
        )


def _download_checkpoint(name: str, preset: Preset | None) -> Path:
    """Download the weights and config files of `preset`, or else of the hub id `name`.

    Returns the weights file. The config files are in the same directory.
    """
    if preset is None:
        _validate_hub_id(name)
        file = _download_first_available(name, [SAFETENSORS_FILENAME, PYTORCH_FILENAME])
        _download_configs(name)
        return file
    candidate_filenames = [preset.filename]
    if preset.filename == SAFETENSORS_FILENAME:  # the repository may have only the other format
        candidate_filenames.append(PYTORCH_FILENAME)
    file = _download_first_available(preset.hub_id, candidate_filenames)
    has_hugging_face_format = preset.spec.resample == "plain" or "hibou" in preset.hub_id
    if has_hugging_face_format:  # `_infer_preset_spec` reads no other preset's config
        _download_file(preset.hub_id, CONFIG_FILENAME)
    return file


def _download_configs(hub_id: str) -> None:
    """Download config.json and, for a Hugging Face model, preprocessor_config.json, if present."""
    config_file = _download_file(hub_id, CONFIG_FILENAME)
    if config_file and "model_type" in _read_json(config_file):
        _download_file(hub_id, PREPROCESSOR_FILENAME)


def _download_first_available(hub_id: str, candidate_filenames: list[str]) -> Path:
    for filename in candidate_filenames:
        file = _download_file(hub_id, filename)
        if file is not None:
            return file
    raise CheckpointError(
        f"could not download {' or '.join(candidate_filenames)} from {hub_id}. Check the name and "
        f"the network; for a gated model, request access at https://huggingface.co/{hub_id} and "
        f"run `hf auth login`. {DOWNLOAD_HINT}"
    )


def _download_file(hub_id: str, filename: str) -> Path | None:
    """Download one file to the Hugging Face cache. Returns None if the file is not found."""
    from huggingface_hub import errors, hf_hub_download  # local checkpoints do not need it

    url = f"https://huggingface.co/{hub_id}"
    try:
        return Path(hf_hub_download(hub_id, filename))
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{hub_id} is gated: request access at {url}, then run `hf auth login`. {DOWNLOAD_HINT}"
        ) from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"{hub_id} is neither a local path nor a hub repository that you can read. Check its "
            f"spelling, or request access at {url} and run `hf auth login`. {DOWNLOAD_HINT}"
        ) from None
    except (errors.EntryNotFoundError, OSError) as error:
        response = getattr(error.__cause__ or error, "response", None)
        if getattr(response, "status_code", None) in (401, 403):
            raise CheckpointError(
                f"the hub denied access to {hub_id}. Run `hf auth login` with a valid token that "
                f"can read gated models, and request access at {url}. {DOWNLOAD_HINT}"
            ) from None
        if isinstance(error, errors.EntryNotFoundError):
            return None
        raise CheckpointError(
            f"could not download {filename} from {hub_id} to the Hugging Face cache: {error}"
        ) from None
    except Exception as error:  # the type of a connection error depends on the hub's HTTP library
        raise CheckpointError(
            f"the download of {hub_id} was interrupted ({error}). Run the same command again"
        ) from None


# -- Reading files, and converting tensor names --

# Substitutions from Hugging Face's, Meta's and CONCH's tensor names to timm's, applied in order.
TENSOR_NAME_SUBSTITUTIONS = (
    (r"^(trunk|vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.", ""),
    (r"^position_embeddings", "pos_embed"),
    (r"^register_tokens", "reg_token"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm\.", "norm."),
    (r"^encoder\.layer\.", "blocks."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"intermediate\.dense|mlp\.weights_in|mlp\.w12", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out|mlp\.w3", "mlp.fc2"),
)
# A training checkpoint nests the encoder, and may hold two. DINO's teacher is the one to use.
PATCH_EMBEDDING_PATTERN = (
    r"(?P<prefix>(?:[^.]+\.)*?)(?:(?:trunk|vit|dinov2|dinov2_with_registers)\.)?"
    r"(?:patch_embed\.proj|embeddings\.patch_embeddings\.projection)\.weight"
)
PREFERRED_PREFIX_PATTERNS = (r"teacher", r"^(state_dict|model)\.")
CHUNKED_BLOCK_PATTERN = r"^blocks\.\d+\.(?=\d+\.)"  # DINOv2 trains blocks.<chunk>.<index>
# Tensors that only these architectures have.
OTHER_ARCHITECTURE_PATTERNS = {
    "DINOv3 or EVA": r"storage_tokens|rope_embed|layer\.0\.attention\.q_proj|blocks\.0\.gamma_1",
    "CLIP or SigLIP": r"logit_scale|\.patch_embedding\.|visual\.conv1|norm_pre\.|pool\.latent",
}
# Tensors that do not affect the embedding.
UNUSED_TENSOR_PATTERN = r"mask_token|(head|classifier|pooler\.dense)\.(weight|bias)"
QKV_PARTS = ("query", "key", "value")
# Tensors whose shapes determine the architecture.
REQUIRED_TENSOR_NAMES = (
    "pos_embed",
    "patch_embed.proj.weight",
    "blocks.0.mlp.fc1.weight",
    "blocks.0.mlp.fc2.weight",
)
MAX_REPORTED_MISMATCHES = 5


def _read_json(file: Path) -> JsonObject:
    """Return the object in `file`, or an empty one if the file does not exist."""
    if not file.is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise CheckpointError(f"{file} is corrupt: it is not a JSON object") from None


def _read_checkpoint(file: Path) -> StateDict:
    """Read the encoder's tensors from a safetensors or PyTorch file. No pickled code is run."""
    try:
        if file.suffix == ".safetensors":
            content = load_file(file)
        else:
            with torch.serialization.safe_globals(list_inert_globals()):
                content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
        ValueError,
    ):
        raise CheckpointError(
            f"{file} is corrupt, or contains objects other than tensors "
            "(code in a checkpoint is never executed)"
        ) from None
    tensors = _flatten_tensors(content)
    _reject_other_architectures(tensors, file)
    prefix = _find_encoder_prefix(tensors, file)
    return {
        re.sub(CHUNKED_BLOCK_PATTERN, "blocks.", key.removeprefix(prefix)): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def list_inert_globals() -> list:
    """What programs save beside tensors, and runs no code: arguments, paths and NumPy numbers."""
    allowed: list = [argparse.Namespace, Path, type(Path()), np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    constructors = {"scalar": np.float64(0), "_reconstruct": np.empty(0)}
    for name, example in constructors.items():
        for module in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
            allowed.append((example.__reduce__()[0], f"{module}.multiarray.{name}"))
    return allowed


def _flatten_tensors(content: object, name: str = "") -> StateDict:
    """Every tensor in nested dictionaries, with its keys joined by dots."""
    if isinstance(content, Tensor):
        return {name: content}
    tensors: StateDict = {}
    if isinstance(content, dict):
        for key, value in content.items():
            tensors |= _flatten_tensors(value, f"{name}.{key}" if name else str(key))
    return tensors


def _reject_other_architectures(tensors: StateDict, file: Path) -> None:
    for architecture, pattern in OTHER_ARCHITECTURE_PATTERNS.items():
        key = next((key for key in tensors if re.search(pattern, key)), None)
        if key:
            raise CheckpointError(
                f"{file} has the architecture of {architecture} (it has {key}), which is not "
                "supported. Expected a ViT, DINO or DINOv2 encoder"
            )


def _find_encoder_prefix(tensors: StateDict, file: Path) -> str:
    """Return what precedes the encoder's own names, such as "teacher.backbone.", or ""."""
    matches = [re.fullmatch(PATCH_EMBEDDING_PATTERN, key) for key in tensors]
    prefixes = [match["prefix"] for match in matches if match]
    for pattern in PREFERRED_PREFIX_PATTERNS:
        preferred = [prefix for prefix in prefixes if re.search(pattern, prefix)]
        prefixes = preferred or prefixes
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{file} holds several encoders: {', '.join(prefixes)}. Save the state dict of one"
        )
    return prefixes[0] if prefixes else ""


def _convert_tensor_name(key: str) -> tuple[str, int | None]:
    """Return (internal_name, qkv_index) for a checkpoint's `key`; see `map_checkpoint_names`."""
    for pattern, replacement in TENSOR_NAME_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    for qkv_index, part in enumerate(QKV_PARTS):
        if f"attn.{part}" in key:
            return key.replace(f"attn.{part}", "attn.qkv"), qkv_index
    return key, None


def _convert_checkpoint(checkpoint: StateDict, file: Path) -> StateDict:
    """Convert a checkpoint to an fp32 state dict for ViT, and drop the unused tensors."""
    state = {}
    for key, tensor in checkpoint.items():
        internal_name, qkv_index = _convert_tensor_name(key)
        if qkv_index is None:
            if not re.fullmatch(UNUSED_TENSOR_PATTERN, internal_name):
                state[internal_name] = tensor.float()
        elif internal_name not in state:
            state[internal_name] = _concatenate_qkv(checkpoint, key, file).float()
    missing_names = [name for name in REQUIRED_TENSOR_NAMES if name not in state]
    if missing_names:
        raise CheckpointError(
            f"{file}: missing {', '.join(missing_names)}. Expected a timm or Hugging Face ViT"
        )
    return state


def _concatenate_qkv(checkpoint: StateDict, key: str, file: Path) -> Tensor:
    """Concatenate a layer's query, key and value tensors. `key` names any one of the three."""
    tensors = []
    for part in QKV_PARTS:
        part_key = re.sub(r"\.(query|key|value)\.", f".{part}.", key)
        if part_key not in checkpoint:
            raise CheckpointError(f"{file}: missing {part_key}")
        tensors.append(checkpoint[part_key])
    return torch.cat(tensors)


def _validate_tensors(
    expected: StateDict, actual: StateDict, checkpoint: StateDict, file: Path
) -> None:
    """Check that `actual`, converted from `checkpoint`, has the names and shapes of `expected`."""
    checkpoint_names = {_convert_tensor_name(key)[0]: key for key in checkpoint}
    mismatches = [f"missing {key}" for key in expected if key not in actual]
    mismatches += [f"unknown {checkpoint_names[key]}" for key in actual if key not in expected]
    for key, tensor in expected.items():
        if key in actual and actual[key].shape != tensor.shape:
            mismatches.append(
                f"{checkpoint_names[key]} has shape {tuple(actual[key].shape)}, "
                f"expected {tuple(tensor.shape)}"
            )
    if not mismatches:
        return
    summary = "; ".join(mismatches[:MAX_REPORTED_MISMATCHES])
    if len(mismatches) > MAX_REPORTED_MISMATCHES:
        summary += f"; and {len(mismatches) - MAX_REPORTED_MISMATCHES} more"
    raise CheckpointError(f"{file} does not match the architecture: {summary}")


# -- Inferring and validating the Spec. A field whose value is None is unknown. --

SPEC_CHOICES = {
    "act": ("gelu", "swiglu"),
    "pool": ("cls", "cls+mean", "mean", "conch"),
    "resample": ("antialias", "plain", "conch"),
    "crop": ("round", "floor", "squash"),
    "interpolation": ("bilinear", "bicubic"),
}
# By size name and width. timm's config.json does not store the number of heads.
TIMM_HEAD_COUNTS = {
    ("tiny", 192): 3,
    ("small", 384): 6,
    ("medium", 512): 8,
    ("base", 768): 12,
    ("large", 1024): 16,
    ("huge", 1280): 16,
    ("giant", 1408): 16,
    ("giant", 1536): 24,
}
# Other timm families (CLIP, SigLIP, ...) change the activation or eps without changing a tensor.
TIMM_ARCHITECTURE_PATTERN = (
    r"(?:vit|deit3?)_(?P<size_name>[a-z]+)_patch\d+(?:_reg4)?_(?P<variant>\d+|dinov2)"
)
TIMM_POOL_TYPES = {"token": "cls", "avg": "mean"}


def _infer_preset_spec(
    name: str, preset: Preset, file: Path, checkpoint: StateDict, state: StateDict
) -> JsonObject:
    """Return the preset's fields, with the checkpoint's own depth, positions and eps."""
    shape_fields = _infer_spec_from_shapes(state)
    spec_fields = asdict(preset.spec)
    spec_fields["depth"] = shape_fields["depth"]
    spec_fields["positions"] = shape_fields["positions"]
    has_hugging_face_format = any("encoder.layer." in key for key in checkpoint)
    if has_hugging_face_format:
        config = _read_json(file.with_name(CONFIG_FILENAME))
        spec_fields["eps"] = config.get("layer_norm_eps", preset.spec.eps)
    if spec_fields["depth"] != preset.spec.depth:
        message = f"{file} has {spec_fields['depth']} blocks, but {name} has {preset.spec.depth}"
        warnings.warn(message, stacklevel=3)  # attributed to the caller of `load`
    return spec_fields


def _infer_spec(config_directory: Path, file: Path, state: StateDict) -> JsonObject:
    """Return the fields that the checkpoint `file` and its config files determine."""
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as reader:
            metadata = reader.metadata() or {}
        if metadata.get(SPEC_METADATA_KEY):
            return json.loads(metadata[SPEC_METADATA_KEY])
    spec_fields = _infer_spec_from_shapes(state)
    spec_fields.update(mean=None, std=None)
    config = _read_json(config_directory / CONFIG_FILENAME)
    if "model_type" in config:
        preprocessor = _read_json(config_directory / PREPROCESSOR_FILENAME)
        spec_fields |= _parse_hugging_face_config(config, spec_fields["registers"])
        if preprocessor:
            spec_fields |= _parse_hugging_face_preprocessor(preprocessor, config)
    elif "architecture" in config:
        is_gated = len(state["blocks.0.mlp.fc1.weight"]) == 2 * spec_fields["hidden"]
        spec_fields |= _parse_timm_architecture(config, spec_fields["width"], is_gated)
        spec_fields |= _parse_timm_preprocessor(config.get("pretrained_cfg", {}))
    return spec_fields


def _infer_spec_from_shapes(state: StateDict) -> JsonObject:
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    block_indices = [int(key.split(".")[1]) for key in state if key.startswith("blocks.")]
    return {
        "width": width,
        "patch": patch,
        "depth": max(block_indices) + 1,
        "hidden": state["blocks.0.mlp.fc2.weight"].shape[1],
        "registers": state["reg_token"].shape[1] if "reg_token" in state else 0,
        "positions": state["pos_embed"].shape[1],
        "layer_scale": any(key.endswith(".gamma") for key in state),
        "qkv_bias": any(key.endswith("qkv.bias") for key in state),
    }


def _parse_hugging_face_config(config: JsonObject, register_count: int) -> JsonObject:
    """Convert config.json to fields of Spec. The defaults are those of transformers."""
    model_type = config["model_type"]
    if model_type not in ("vit", "dinov2", "dinov2_with_registers"):
        raise CheckpointError(
            f"model_type must be vit, dinov2 or dinov2_with_registers, got {model_type!r}"
        )
    size = config.get("image_size", 224)
    return {
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "act": "swiglu" if config.get("use_swiglu_ffn") else config.get("hidden_act", "gelu"),
        "registers": config.get("num_register_tokens", register_count),
        "layer_scale": model_type != "vit",
        "qkv_bias": config.get("qkv_bias", True),
        "eps": config.get("layer_norm_eps", 1e-12 if model_type == "vit" else 1e-6),
        "resample": "antialias" if register_count else "plain",
        "size": size,
        "resize": size,
    }


def _parse_hugging_face_preprocessor(preprocessor: JsonObject, config: JsonObject) -> JsonObject:
    """Convert preprocessor_config.json to fields of Spec, with the defaults of transformers."""
    resize = preprocessor.get("size", config.get("image_size", 224))
    crop_size = preprocessor.get("crop_size") if preprocessor.get("do_center_crop") else None
    # Each size is a number, or an object with "shortest_edge" or with "height" and "width".
    if isinstance(resize, dict):
        keeps_aspect_ratio = "shortest_edge" in resize
        resize = max(side for side in resize.values() if side)
    else:
        keeps_aspect_ratio = bool(crop_size)
    if isinstance(crop_size, dict):
        crop_size = max(side for side in crop_size.values() if side)
    is_vit = config["model_type"] == "vit"
    default_filter = Image.Resampling.BILINEAR if is_vit else Image.Resampling.BICUBIC
    resize_filter = Image.Resampling(preprocessor.get("resample", default_filter))
    is_normalised = preprocessor.get("do_normalize", True)
    return {
        "size": crop_size or resize,
        "resize": resize,
        "crop": "floor" if keeps_aspect_ratio else "squash",
        "interpolation": resize_filter.name.lower(),
        "mean": preprocessor.get("image_mean") if is_normalised else (0, 0, 0),
        "std": preprocessor.get("image_std") if is_normalised else (1, 1, 1),
    }


def _parse_timm_architecture(config: JsonObject, width: int, is_gated: bool) -> JsonObject:
    """Convert timm's config.json to the architecture's fields of Spec."""
    model_args = config.get("model_args", {})
    global_pool = model_args.get("global_pool", config.get("global_pool", "token"))
    spec_fields: JsonObject = {"heads": None, "act": None, "eps": None}
    spec_fields["pool"] = TIMM_POOL_TYPES.get(global_pool)

    match = re.fullmatch(TIMM_ARCHITECTURE_PATTERN, config["architecture"])
    has_custom_layers = any(key in model_args for key in ("act_layer", "mlp_layer", "norm_layer"))
    if match:
        spec_fields["heads"] = TIMM_HEAD_COUNTS.get((match["size_name"], width))
    if match and not has_custom_layers:
        spec_fields["eps"] = 1e-6
        if not is_gated:
            spec_fields["act"] = "gelu"
        elif match["variant"] == "dinov2":
            spec_fields["act"] = "swiglu"

    if "num_heads" in model_args:
        spec_fields["heads"] = model_args["num_heads"]
    if "depth" in model_args:
        spec_fields["depth"] = model_args["depth"]
    return spec_fields


def _parse_timm_preprocessor(pretrained_config: JsonObject) -> JsonObject:
    """Convert timm's "pretrained_cfg" to fields of Spec. The defaults are those of timm."""
    size = pretrained_config.get("input_size", [224])[-1]
    return {
        "size": size,
        "resize": math.floor(size / pretrained_config.get("crop_pct", 0.875)),
        "crop": "squash" if pretrained_config.get("crop_mode") == "squash" else "round",
        "interpolation": pretrained_config.get("interpolation", "bicubic"),
        "mean": pretrained_config.get("mean"),
        "std": pretrained_config.get("std"),
    }


def _build_spec(spec_fields: JsonObject, img_size: int | None, name: str) -> Spec:
    """Complete `spec_fields` with Spec's defaults, apply `img_size`, and validate the result."""
    defaults: JsonObject = {field.name: field.default for field in fields(Spec)}
    unknown_keys = sorted(set(spec_fields) - set(defaults))
    if unknown_keys:
        raise CheckpointError(
            f"Spec has no field {', '.join(unknown_keys)}. Its fields are: {', '.join(defaults)}"
        )
    values = defaults | spec_fields
    _validate_spec_fields(values, name)
    for key, value in values.items():
        if isinstance(value, list):  # JSON has no tuples
            values[key] = tuple(value)
    spec = Spec(**values)
    if img_size:  # scale `resize` too, to keep the field of view
        spec = replace(spec, size=img_size, resize=img_size * spec.resize // spec.size)
    _validate_spec(spec, name)
    return spec


def _validate_spec_fields(values: JsonObject, name: str) -> None:
    """Check each field on its own."""
    missing_keys = [
        key
        for key, value in values.items()
        if value is MISSING or (value is None and key not in ("mean", "std"))
    ]
    if missing_keys:
        raise CheckpointError(
            f"{name} does not specify {', '.join(missing_keys)}. Name its preset "
            "(--model PRESET --weights FILE), put its config.json in the same directory, or pass "
            """the values, as in --spec '{"heads": 16, "act": "gelu"}'"""
        )
    for key, choices in SPEC_CHOICES.items():
        if values[key] not in choices:
            raise CheckpointError(
                f"{name}: {key} must be one of {', '.join(choices)}, got {values[key]!r}"
            )
    numeric_keys = [field.name for field in fields(Spec) if field.type in (int, float)]
    for key in numeric_keys:
        value = values[key]
        if not isinstance(value, int | float) or value < 0:
            raise CheckpointError(f"{name}: {key} must be a number >= 0, got {value!r}")


def _validate_spec(spec: Spec, name: str) -> None:
    """Check that the fields are consistent with each other."""
    if spec.size < spec.patch or spec.size % spec.patch:
        raise CheckpointError(
            f"{name}: the image size must be a multiple of the patch size {spec.patch}, "
            f"got {spec.size}"
        )
    if spec.resize < spec.size:
        raise CheckpointError(
            f"{name}: resize must be at least size ({spec.size}), got {spec.resize}"
        )
    if spec.heads < 1 or spec.width % spec.heads:
        raise CheckpointError(f"{name}: heads must divide width ({spec.width}), got {spec.heads}")
    prefix_length = spec.positions - math.isqrt(spec.positions) ** 2
    if prefix_length not in (0, 1, 1 + spec.registers):
        raise CheckpointError(
            f"{name}: pos_embed has {spec.positions} rows, which do not form a square grid"
        )
