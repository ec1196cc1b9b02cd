"""Segment a slide's tissue, and build the grid of patches that covers it. Not in the paper.

1. Estimate the background colour from the slide's overview.
2. Convert each pixel to absorption, 1 - pixel / background, which cancels the scanner's tint.
3. Keep pixels that are clearly stained, or faintly stained and textured, and are not pen ink.

The thresholds are empirical: they were tuned on the overviews in tests/test_tissue.py. Radii are
in overview pixels, of which a patch has 8 per side.
"""

from typing import NamedTuple

import numpy as np

from slides.reader import OVERVIEW_PATCH_SIDE, Slide, read_overview

TISSUE_FRACTION_THRESHOLD = 1 / 8  # a patch is kept if its tissue fraction exceeds this
STAIN_THRESHOLD = 0.035  # green excess above which a pixel is tissue, even without texture
MIN_ABSORPTION = -0.03  # clips unscanned white, which would otherwise have the inverse tint
FAINT_ROUGHNESS_THRESHOLD = 0.005  # roughness above which a faintly stained area can be tissue
UNSTAINED_ROUGHNESS_THRESHOLD = 0.002  # the same for an unstained area next to faint tissue
DEFAULT_BACKGROUND = 245  # grey level assumed if the overview shows no background
ROW_BLOCK_HEIGHT = 512  # overview rows segmented at a time, to bound memory
ROW_BLOCK_MARGIN = 80  # rows of context above and below a block, for the filters


class PatchGrid(NamedTuple):
    """A slide's tissue patches. Coordinates and lengths are in level-0 pixels."""

    coords: np.ndarray  # (n, 2), the (x, y) of each patch's top left corner
    side: int  # of a patch
    width: int  # of the area that `overview` covers
    unreadable: int  # the number of patches that are missing from `overview`
    overview: np.ndarray  # uint8 (h, w, 3), OVERVIEW_PATCH_SIDE pixels per patch
    mask: np.ndarray  # bool (h, w), True for tissue


class Absorption(NamedTuple):
    """The fraction of the background's light that each pixel absorbs. All fields are (h, w)."""

    red: np.ndarray
    green: np.ndarray
    blue: np.ndarray
    minimum: np.ndarray  # over the channels; high for grey or black pixels
    mean: np.ndarray  # over the channels
    green_excess: np.ndarray  # green - (red + blue) / 2; haematoxylin and eosin absorb green most


def build_patch_grid(slide: Slide, microns: float) -> PatchGrid:
    """Find the non-overlapping square patches of side `microns` that contain tissue.

    Raises:
        InputError: a patch is under `OVERVIEW_PATCH_SIDE` pixels at the slide's resolution.
    """
    side = slide.compute_patch_side(microns)
    overview, unreadable_count = read_overview(slide, side)
    mask = segment_tissue(overview)
    width = overview.shape[1] // OVERVIEW_PATCH_SIDE * side
    return PatchGrid(select_patches(mask, side), side, width, unreadable_count, overview, mask)


def select_patches(mask: np.ndarray, side: int) -> np.ndarray:
    """Return the level-0 (x, y) of each patch with enough tissue, as (n, 2).

    Args:
        mask: bool (h, w), the tissue mask of a whole overview.
        side: a patch's side in level-0 pixels.
    """
    row_count = len(mask) // OVERVIEW_PATCH_SIDE
    patch_masks = mask.reshape(row_count, OVERVIEW_PATCH_SIDE, -1, OVERVIEW_PATCH_SIDE)
    tissue_fraction = patch_masks.mean((1, 3))  # (rows, columns)
    return np.argwhere(tissue_fraction > TISSUE_FRACTION_THRESHOLD)[:, ::-1] * side


def segment_tissue(rgb: np.ndarray) -> np.ndarray:
    """Return the bool (h, w) tissue mask of the uint8 (h, w, 3) overview `rgb`."""
    background = _estimate_background(rgb)
    block_masks = []
    for row_start in range(0, len(rgb), ROW_BLOCK_HEIGHT):
        top_margin = min(row_start, ROW_BLOCK_MARGIN)
        block = rgb[row_start - top_margin : row_start + ROW_BLOCK_HEIGHT + ROW_BLOCK_MARGIN]
        mask = _segment_block(_compute_absorption(block, background))
        block_masks.append(mask[top_margin : top_margin + ROW_BLOCK_HEIGHT])
    return np.concatenate(block_masks)


# ---- Background colour ---------------------------------------------------------------------------


def _estimate_background(rgb: np.ndarray) -> np.ndarray:
    """Return the colour of the empty slide, as float32 (3,)."""
    row_stride = 1 + rgb.size // 3_000_000  # samples about a million pixels at most
    sample = rgb[::row_stride].clip(1).astype(np.float32)
    brightness = sample.prod(2) ** (1 / 3)
    # Scanners fill unscanned areas with one constant colour, the brightest in the image.
    fill_colour = sample.max((0, 1))
    is_scanned = (sample < fill_colour - 1).any(2)
    is_pale = _detect_pale_pixels(sample, brightness)

    # Prefer smooth, pale, scanned pixels, if they exceed 2% of the scanned area.
    is_candidate = is_pale & _detect_smooth_pixels(brightness) & is_scanned
    if is_candidate.sum() > 0.02 * is_scanned.sum():
        colour = _average_near_quantile(sample[is_candidate], brightness[is_candidate], 0.75)
        if not _is_tissue_on_constant_background(colour, fill_colour, is_scanned):
            return colour
    # Otherwise use the brightest pale pixels, which may have the fill colour.
    if is_pale.sum() > 0.002 * is_scanned.sum():
        return _average_near_quantile(sample[is_pale], brightness[is_pale], 0.99)
    return np.full(3, DEFAULT_BACKGROUND, np.float32)


def _detect_pale_pixels(rgb: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """Detect pixels that are bright and unsaturated enough to be a tinted background."""
    red, green, blue = rgb.transpose(2, 0, 1)
    is_bright = brightness > 130
    is_unsaturated = rgb.min(2) > 0.7 * rgb.max(2)
    pinkness = np.maximum(red, (red + blue) / 2) / green - 1
    max_pinkness = ((green - 110) / 250).clip(max=0.23)  # stricter for darker pixels
    return is_bright & is_unsaturated & (pinkness < max_pinkness)


def _detect_smooth_pixels(brightness: np.ndarray) -> np.ndarray:
    """Detect pixels that differ from their two horizontal neighbours by under 2% in total."""
    left_difference = abs(np.roll(brightness, 1, 1) - brightness)
    right_difference = abs(np.roll(brightness, -1, 1) - brightness)
    return left_difference + right_difference < 0.02 * brightness


def _average_near_quantile(
    colours: np.ndarray, brightness: np.ndarray, quantile: float
) -> np.ndarray:
    """Average the `colours` (n, 3) whose `brightness` (n,) is within 2% of its `quantile`."""
    is_near = abs(brightness / np.quantile(brightness, quantile, method="higher") - 1) < 0.02
    return colours[is_near].mean(0, dtype=float).astype(np.float32)


def _is_tissue_on_constant_background(
    colour: np.ndarray, fill_colour: np.ndarray, is_scanned: np.ndarray
) -> bool:
    """Whether `colour` is stained relative to a non-white fill, which is then the background."""
    if is_scanned.mean() > 0.99 or fill_colour.min() >= 254:
        return False
    green_excess = (colour / fill_colour) @ (0.5, -1, 0.5)
    return bool(green_excess >= STAIN_THRESHOLD)


# ---- Segmentation rules --------------------------------------------------------------------------


def _compute_absorption(rgb: np.ndarray, background: np.ndarray) -> Absorption:
    red, green, blue = (1 - rgb / background).clip(MIN_ABSORPTION).transpose(2, 0, 1)
    minimum = np.minimum(np.minimum(red, green), blue)
    mean = (red + green + blue) / 3
    return Absorption(red, green, blue, minimum, mean, green_excess=green - (red + blue) / 2)


def _segment_block(absorption: Absorption) -> np.ndarray:
    """Combine the rules into a bool (h, w) tissue mask."""
    is_dense_ink, is_thin_ink = _detect_ink(absorption)
    # The 1-pixel margin also excludes the blurred edge of a pen stroke.
    is_ink_free = _apply_box_filter(is_dense_ink | is_thin_ink, 1) == 0

    is_stained = _detect_haematoxylin_eosin(absorption) | _detect_dab(absorption)
    roughness = _compute_roughness(absorption, is_ink_free)
    is_faint = _detect_faint_tissue(absorption, roughness, is_ink_free)
    is_faint |= _detect_unstained_tissue(absorption, roughness, is_faint, is_stained)
    is_faint &= _detect_foreground(absorption)

    is_tissue = (is_stained | is_faint) & is_ink_free
    # Closing fills the spaces between the thin walls of fat and lung.
    return _apply_binary_closing(is_tissue, 3) & ~is_dense_ink


def _detect_ink(absorption: Absorption) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of dense pen ink, and of thin pen strokes on the background."""
    red, green, blue = absorption.red, absorption.green, absorption.blue
    minimum = absorption.minimum
    # Green and blue ink absorb red most. Red ink absorbs green and blue about equally.
    is_green = red - green > 0.35 * (red - blue)
    is_blue = red - blue > 0.45
    is_green_or_blue = (red - green > 0.05) & (is_green | is_blue)
    is_red = (green - red > 0.1) & (green > 2 * red) & (abs(green - blue) < 0.3 * (green - red))
    # Black ink is very dark, or dark and grey. The last condition excludes brown DAB.
    is_dark_grey = (minimum > 0.47) & (green - minimum < 0.13)
    is_black = ((minimum > 0.77) | is_dark_grey) & (blue - red < 0.12)

    is_saturated = (is_green_or_blue & (red - minimum > 0.12)) | (is_red & (green - red > 0.4))
    # Opening removes isolated pixels, which are vessels or glands.
    is_dense = _apply_binary_opening(is_saturated | is_black, 1)
    # A less saturated colour is ink only if its neighbourhood is mostly background.
    foreground_fraction = _apply_box_filter(absorption.mean > 0.05, 8)
    is_thin = (is_green_or_blue | is_red) & (foreground_fraction < 0.45)
    return is_dense, is_thin


def _detect_haematoxylin_eosin(absorption: Absorption) -> np.ndarray:
    """Detect a green excess above the threshold, with a local mean above half the threshold."""
    # The threshold rises with darkness, to exclude shadows.
    threshold = STAIN_THRESHOLD + (absorption.minimum / 3).clip(0, 0.05)
    local_excess = _apply_box_filter(absorption.green_excess, 2)
    return (absorption.green_excess > threshold) & (local_excess > threshold / 2)


def _detect_dab(absorption: Absorption) -> np.ndarray:
    """Detect the brown of diaminobenzidine (DAB), which absorbs blue most and red least."""
    red, green, blue = absorption.red, absorption.green, absorption.blue
    return (blue - red > 0.2) & (blue > green + 0.03) & (green > red + 0.08)


def _compute_roughness(absorption: Absorption, is_ink_free: np.ndarray) -> np.ndarray:
    """Return the local mean difference between adjacent pixels, in the smoothest direction.

    Fat and pale tissue vary in every direction. Streaks and coverslip edges are smooth along
    their length, so they score low.
    """
    directional_roughness = []
    for shift in (0, 1), (1, 0), (1, 1), (1, -1):
        difference = abs(np.roll(absorption.mean, shift, (0, 1)) - absorption.mean)
        clipped = difference.clip(max=0.012)  # limits the contribution of one sharp edge
        directional_roughness.append(_apply_box_filter(clipped * is_ink_free, 5))
    return np.min(directional_roughness, 0)


def _detect_faint_tissue(
    absorption: Absorption, roughness: np.ndarray, is_ink_free: np.ndarray
) -> np.ndarray:
    """Detect fat and pale tissue: rough areas that, unlike dust and noise, have some stain."""
    has_stain = _detect_diffuse_stain(absorption, roughness, is_ink_free)
    has_stain |= _detect_stained_texture(absorption, is_ink_free)
    return _apply_binary_opening((roughness > FAINT_ROUGHNESS_THRESHOLD) & has_stain, 4)


def _detect_diffuse_stain(
    absorption: Absorption, roughness: np.ndarray, is_ink_free: np.ndarray
) -> np.ndarray:
    """Detect a small mean green excess. The threshold is lower where `roughness` is higher."""
    excess = (absorption.green_excess - absorption.minimum.clip(0) / 32).clip(-0.03, 0.03)
    return _apply_box_filter(excess * is_ink_free, 5) > 0.0115 - 0.7 * roughness


def _detect_stained_texture(absorption: Absorption, is_ink_free: np.ndarray) -> np.ndarray:
    """Detect areas whose darker pixels are also more stained, such as the walls of fat cells.

    The local regression slope of green excess on mean absorption must exceed 0.35.
    """
    mean_detail = (absorption.mean - _apply_box_filter(absorption.mean, 2)) * is_ink_free
    excess_detail = absorption.green_excess - _apply_box_filter(absorption.green_excess, 2)
    covariance = _apply_box_filter(mean_detail * excess_detail, 5)
    variance = _apply_box_filter(mean_detail**2, 5)
    return covariance > 0.35 * (variance + 1e-5)


def _detect_unstained_tissue(
    absorption: Absorption, roughness: np.ndarray, is_faint: np.ndarray, is_stained: np.ndarray
) -> np.ndarray:
    """Detect colourless tissue. It resembles background, so it counts only near faint tissue."""
    is_candidate = roughness > UNSTAINED_ROUGHNESS_THRESHOLD
    is_candidate &= _apply_box_filter(absorption.mean, 2) > 0.008  # darker than the background
    is_candidate &= _apply_box_filter(absorption.minimum, 2) < 0.05  # not a shadow
    is_candidate &= _apply_box_filter(absorption.blue - absorption.green, 2) < 0.01  # not yellow
    # The border of clearly stained tissue is also in `is_faint`, and must not count.
    is_seed = is_faint & (_apply_box_filter(is_stained, 5) < 0.08)
    is_near_seed = _apply_box_filter(is_seed, 40) > 0.04
    return _apply_binary_opening(is_candidate, 4) & is_near_seed


def _detect_foreground(absorption: Absorption) -> np.ndarray:
    """Exclude the margin of background that the box filters add around faint tissue."""
    threshold = 0.005 + _apply_box_filter(absorption.mean, 5) / 3
    return (absorption.mean > 0.003) & (_apply_box_filter(absorption.mean, 1) > threshold)


# ---- Filters with a square window of side 2 * radius + 1 -----------------------------------------


def _apply_binary_opening(mask: np.ndarray, radius: int) -> np.ndarray:
    eroded = _apply_box_filter(~mask, radius) == 0
    return _apply_box_filter(eroded, radius) > 0


def _apply_binary_closing(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~_apply_binary_opening(~mask, radius)


def _apply_box_filter(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the float32 mean of `values` (h, w) in each window, using a summed-area table."""
    side = 2 * radius + 1
    table = np.pad(values, (radius + 1, radius), "edge").cumsum(1, dtype=float).cumsum(0)
    sums = table[side:, side:] - table[:-side, side:] - table[side:, :-side] + table[:-side, :-side]
    return sums.astype(np.float32) / side**2
