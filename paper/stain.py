"""Reinhard (2001) and Macenko (2009) stain normalisation, batched, on any device.

    normalised = stain.macenko(images, reference)  # uint8 (n, 3, H, W) and (3, H', W')

An image with too little tissue to fit is returned unchanged. In shapes, P = H * W.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BACKGROUND_INTENSITY = 240  # Macenko's I_0
MIN_OPTICAL_DENSITY = 0.15  # Macenko's beta: a pixel below this in any channel is background
MIN_TISSUE_FRACTION = 0.02  # of an image's pixels
MIN_INTENSITY_RANGE = 16  # an image with no larger range is uniform, and has no separable stains
MIN_LAB_STD = 0.05  # Reinhard divides by each channel's standard deviation
CPU_CHUNK_SIZE = 4  # images at a time, so that intermediate tensors fit in the CPU cache
GPU_CHUNK_SIZE = 64

D65_WHITE = torch.tensor([[0.95047], [1.0], [1.08883]])
LINEAR_RGB_TO_XYZ = torch.tensor(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
LINEAR_RGB_TO_RELATIVE_XYZ = LINEAR_RGB_TO_XYZ / D65_WHITE
# Maps CIELAB's (f(X), f(Y), f(Z)) to (L + 16, a, b).
COMPRESSED_XYZ_TO_LAB = torch.tensor([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])


def macenko(images: Tensor, reference: Tensor) -> Tensor:
    """Separate each image into two stains, and recombine them with the reference's stains.

    Args:
        images: uint8 (n, 3, H, W), on any device.
        reference: uint8 (3, H', W'), which provides the stain vectors and concentrations.

    Returns:
        uint8 (n, 3, H, W), on the device of `images`.

    Raises:
        ValueError: a dtype or shape is wrong, or `reference` has too little tissue.
    """
    reference_pixels = _prepare_reference(reference, images)
    reference_is_tissue, _ = _detect_tissue(reference_pixels)
    target = _fit_stains(reference_pixels, reference_is_tissue)

    def normalise_chunk(pixels: Tensor, is_tissue: Tensor) -> tuple[Tensor, Tensor]:
        source = _fit_stains(pixels, is_tissue)
        gain = target.max_concentration / source.max_concentration  # (n, 2)
        transform = (-target.vectors * gain[:, None]) @ source.unmixing_matrix  # (n, 3, 3)
        normalised = (transform @ source.optical_density).exp_().mul_(BACKGROUND_INTENSITY)
        return normalised, (source.max_concentration > 0).all(1)

    return _normalise_in_chunks(images, normalise_chunk)


def reinhard(images: Tensor, reference: Tensor) -> Tensor:
    """Match each image's mean and standard deviation to the reference's, per CIELAB channel.

    The arguments, result and errors are those of `macenko`.
    """
    reference_lab = _convert_rgb_to_lab(_prepare_reference(reference, images))
    target_mean, target_std = _compute_mean_and_std(reference_lab)

    def normalise_chunk(pixels: Tensor, _is_tissue: Tensor) -> tuple[Tensor, Tensor]:
        lab = _convert_rgb_to_lab(pixels)
        mean, std = _compute_mean_and_std(lab)
        gain = target_std / std
        lab.mul_(gain).add_(target_mean - gain * mean)
        return _convert_lab_to_rgb(lab), (std > MIN_LAB_STD).all(1)[:, 0]

    return _normalise_in_chunks(images, normalise_chunk)


METHODS = {"reinhard": reinhard, "macenko": macenko}


def select_reference(images: Tensor) -> Tensor:
    """Of the images with enough tissue, return the one whose mean colour is nearest the median.

    `images` is uint8 (n, 3, H, W), and the result is (3, H, W).

    Raises:
        ValueError: no image has enough tissue.
    """
    _, has_enough_tissue = _detect_tissue(images.flatten(2))
    candidates = images[has_enough_tissue]
    if len(candidates) == 0:
        raise ValueError("no source image has enough tissue to be the stain reference")
    mean_colours = candidates.float().mean((2, 3))  # (candidates, 3)
    distances = (mean_colours - mean_colours.median(0).values).norm(dim=1)
    return candidates[distances.argmin()]


def _detect_tissue(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """For uint8 (n, 3, P), return the tissue mask (n, P), and which images have enough (n,)."""
    intensity_threshold = int(BACKGROUND_INTENSITY * math.exp(-MIN_OPTICAL_DENSITY))
    max_channel = torch.maximum(torch.maximum(pixels[:, 0], pixels[:, 1]), pixels[:, 2])
    is_tissue = max_channel < intensity_threshold
    has_contrast = (pixels.amax(2) - pixels.amin(2)).amax(1) > MIN_INTENSITY_RANGE
    min_tissue_count = max(3, MIN_TISSUE_FRACTION * pixels.shape[2])
    return is_tissue, has_contrast & (is_tissue.sum(1, dtype=torch.int32) >= min_tissue_count)


def _prepare_reference(reference: Tensor, images: Tensor) -> Tensor:
    """Validate both arguments, and return `reference` as (1, 3, P) on the device of `images`."""
    is_uint8 = images.dtype == torch.uint8 and reference.dtype == torch.uint8
    is_rgb = images.shape[1:-2] == (3,) and reference.shape[:-2] == (3,)
    if not is_uint8 or not is_rgb:
        raise ValueError("images must be uint8 (n, 3, H, W), and reference uint8 (3, H, W)")
    pixels = reference.to(images.device).reshape(1, 3, -1).contiguous()
    _, has_enough_tissue = _detect_tissue(pixels)
    if not has_enough_tissue.item():
        raise ValueError("the reference image has too little tissue")
    return pixels


def _normalise_in_chunks(
    images: Tensor, normalise_chunk: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Copy `images`, and replace those that have enough tissue and a valid fit.

    `normalise_chunk` maps uint8 pixels (n, 3, P) and their tissue mask (n, P) to float pixels
    (n, 3, P) and whether each fit is valid (n,).
    """
    result = images.clone(memory_format=torch.contiguous_format)
    chunk_size = CPU_CHUNK_SIZE if images.is_cpu else GPU_CHUNK_SIZE
    for chunk in result.flatten(2).split(chunk_size):  # views of `result`
        is_tissue, has_enough_tissue = _detect_tissue(chunk)
        normalised, is_valid = normalise_chunk(chunk, is_tissue)
        normalised = normalised.clamp_(0, 255).int()
        for index in (is_valid & has_enough_tissue).nonzero()[:, 0].tolist():
            chunk[index] = normalised[index]
    return result


# ---- Macenko: stain separation -------------------------------------------------------------------


class _StainFit(NamedTuple):
    optical_density: Tensor  # (n, 3, P)
    vectors: Tensor  # (n, 3, 2): haematoxylin, then eosin
    unmixing_matrix: Tensor  # (n, 2, 3): the pseudo-inverse of `vectors`
    max_concentration: Tensor  # (n, 2): each stain's 99th percentile


def _fit_stains(pixels: Tensor, is_tissue: Tensor) -> _StainFit:
    """Fit two stains to each image of uint8 `pixels` (n, 3, P), given its tissue mask (n, P)."""
    image_count, _, pixel_count = pixels.shape
    # -log((pixels + 1) / I_0), computed in place.
    optical_density = pixels.float().add_(1).log_().neg_().add_(math.log(BACKGROUND_INTENSITY))
    vectors = _estimate_stain_vectors(optical_density, is_tissue)
    unmixing_matrix = torch.linalg.pinv(vectors.cpu()).to(pixels.device)
    concentrations = (unmixing_matrix @ optical_density).flatten(0, 1)  # (2n, P), least squares
    ranks = torch.full((2 * image_count, 1), round(0.99 * (pixel_count - 1)), device=pixels.device)
    max_concentration = _select_order_statistics(concentrations, ranks).view(-1, 2)
    return _StainFit(optical_density, vectors, unmixing_matrix, max_concentration)


def _estimate_stain_vectors(optical_density: Tensor, is_tissue: Tensor) -> Tensor:
    """Return (n, 3, 2): the directions at the 1st and 99th percentile angle in the stain plane."""
    mask = is_tissue.view(torch.uint8).float()[:, None]  # (n, 1, P)
    tissue_count = mask.sum(2).clamp_min(1)  # (n, 1)

    # The stain plane is spanned by the top two principal components of the tissue pixels.
    centred = optical_density * mask
    mean = centred.sum(2, keepdim=True) / tissue_count[..., None]  # (n, 3, 1)
    centred.addcmul_(mean, mask, value=-1)
    eigenvectors = torch.linalg.eigh((centred @ centred.mT).cpu()).eigenvectors
    plane = eigenvectors[..., 1:].to(optical_density.device)  # (n, 3, 2)

    projected = plane.mT @ optical_density  # (n, 2, P)
    angles = torch.atan2(projected[:, 1], projected[:, 0])
    angles.add_(1 - mask[:, 0], alpha=10)  # 10 > 2 pi, so background pixels sort last
    ranks = ((tissue_count - 1) * tissue_count.new_tensor([0.01, 0.99])).round().long()
    extreme_angles = _select_order_statistics(angles, ranks)  # (n, 2)
    vectors = plane @ torch.stack([extreme_angles.cos(), extreme_angles.sin()], 1)
    is_haematoxylin_first = vectors[:, :1, :1] > vectors[:, :1, 1:]  # it absorbs more red
    return torch.where(is_haematoxylin_first, vectors, vectors.flip(2))


def _select_order_statistics(values: Tensor, ranks: Tensor) -> Tensor:
    """From each row of `values` (n, P), select the entries at `ranks` (n, r). 0 is the smallest."""
    if not values.is_cpu:
        return values.sort().values.gather(1, ranks)
    # NumPy's selection uses SIMD instructions, and torch's does not.
    selected = []
    for row, row_ranks in zip(values.numpy(), ranks.tolist()):
        selected.append([np.partition(row, rank)[rank] for rank in row_ranks])
    return torch.from_numpy(np.array(selected))


# ---- Reinhard: colour conversion. The constants are those of sRGB and CIELAB ---------------------


def _convert_rgb_to_lab(pixels: Tensor) -> Tensor:
    """Convert uint8 sRGB (n, 3, P) to (L + 16, a, b). The offset of L cancels in `reinhard`."""
    levels = torch.arange(256, device=pixels.device) / 255
    lookup_table = _apply_transfer_function(
        levels, 0.04045, 1 / 12.92, lambda value: ((value + 0.055) / 1.055) ** 2.4
    )
    linear_rgb = lookup_table.index_select(0, pixels.flatten().int()).view(pixels.shape)
    xyz = _apply_colour_matrix(LINEAR_RGB_TO_RELATIVE_XYZ, linear_rgb)
    compressed_xyz = _apply_transfer_function(
        xyz, 0.008856, 7.787, lambda value: _raise_to_power_(value, 1 / 3)
    )
    return _apply_colour_matrix(COMPRESSED_XYZ_TO_LAB, compressed_xyz)


def _convert_lab_to_rgb(lab: Tensor) -> Tensor:
    """Invert `_convert_rgb_to_lab`, giving unclipped floats on a scale of 0 to 255."""

    def encode_gamma(value: Tensor) -> Tensor:
        return _raise_to_power_(value, 1 / 2.4).mul_(1.055 * 255).sub_(0.055 * 255)

    compressed_xyz = _apply_colour_matrix(COMPRESSED_XYZ_TO_LAB.inverse(), lab)
    xyz = _apply_transfer_function(compressed_xyz, 0.2068966, 1 / 7.787, lambda f: f.pow_(3))
    linear_rgb = _apply_colour_matrix(LINEAR_RGB_TO_RELATIVE_XYZ.inverse(), xyz)
    return _apply_transfer_function(linear_rgb, 0.0031308, 12.92 * 255, encode_gamma)


def _apply_transfer_function(
    values: Tensor, threshold: float, slope: float, curve: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `curve` above `threshold`, and its linear continuation with `slope` below.

    This overwrites `values`, and is much faster than `torch.where`.
    """
    curved_part = curve(values.clamp_min(threshold))
    linear_part = values.sub_(threshold).clamp_max_(0)
    return curved_part.add_(linear_part, alpha=slope)


def _raise_to_power_(values: Tensor, exponent: float) -> Tensor:
    """Compute `values ** exponent` in place, for positive `values`."""
    return values.log_().mul_(exponent).exp_()


def _apply_colour_matrix(matrix: Tensor, pixels: Tensor) -> Tensor:
    """Multiply `matrix` (3, 3) by `pixels` (n, 3, P)."""
    return matrix.to(pixels.device).expand(len(pixels), 3, 3) @ pixels


def _compute_mean_and_std(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """For (n, 3, P), return each channel's mean and sample standard deviation, both (n, 3, 1)."""
    mean = pixels.mean(2, keepdim=True)
    norm = torch.linalg.vector_norm(pixels - mean, dim=2, keepdim=True)
    return mean, norm / (pixels.shape[2] - 1) ** 0.5
