"""Tissue segmentation. Its thresholds were tuned on these overviews, so none is held out."""

import functools
import itertools

import numpy as np
import openslide
import pytest
from helpers import SHARED, needs_data
from PIL import Image, ImageDraw
from slide_helpers import BACKGROUND_COLOUR, TISSUE_COLOUR, make_tissue_image, write_tiff

from slides import tissue
from slides.reader import open_slide
from slides.tissue import build_patch_grid, segment_tissue, select_patches

# Model-labelled polygons that loosely enclose all the tissue of an overview, separated by "/".
OUTLINES = {
    "camelyon_jpeg.dcm": """
        46,92 108,54 200,69 231,169 323,135 423,100 461,92 526,111 523,200 469,346 476,400 423,446
        418,530 377,572 307,569 261,515 231,515 192,627 131,627 77,476 54,307 /
        612,104 674,66 766,81 797,181 889,147 989,112 1027,104 1092,123 1089,212 1035,358 1042,412
        989,458 984,542 943,584 873,581 827,527 797,527 758,639 697,639 643,488 620,319""",
    "pen_green.png": """
        217,315 324,177 432,85 440,23 570,0 693,23 832,0 958,108 954,161 862,254 593,515 386,392 /
        178,430 240,384 347,469 555,507 606,638 570,692 417,690 209,802 117,802 55,676 71,581
        200,540""",
    "ihc_streaks.png": """
        552,452 555,400 635,310 680,278 800,272 812,235 870,240 898,290 880,360 755,452 /
        945,160 995,120 1068,128 1075,175 1160,180 1180,310 1060,305 1020,362 995,310 975,210 /
        1198,168 1262,168 1262,192 1198,192""",
    "diagnostic-slide-thumb-rgb.png": """
        30,60 70,35 260,110 235,45 400,75 430,150 385,205 440,260 450,350 400,420 110,505 25,440""",
    "wsi-blue-pen.png": """
        0,0 120,0 132,25 125,55 146,55 142,90 105,85 90,110 0,120""",
}
CLEAN_BACKGROUND_OVERVIEWS = [
    "hs2p_slide.jpg",
    "tma_spots.jpeg",
    "CMU-1-Small-Region.svs",
    "tcga-cr-7395-01a-01-ts1.svs",
]
# A tint is a (red, green, blue) gain.
NO_TINT = (1, 1, 1)
EXTREME_TINTS = [tint for tint in itertools.product((0.85, 1), repeat=3) if tint != NO_TINT]
TINTS = EXTREME_TINTS + np.random.default_rng(1).uniform(0.85, 1, (3, 3)).tolist()


@functools.cache
def load_overview(name):
    if name.endswith((".svs", ".dcm")):
        downsample = 16 if name.endswith(".svs") else 1
        with openslide.OpenSlide(SHARED / "slides" / name) as handle:
            image = handle.read_region((0, 0), 0, handle.dimensions).reduce(downsample)
    else:
        image = Image.open(SHARED / "overviews" / name)
    rgb = np.asarray(image.convert("RGB"))
    if name == "tma_spots.jpeg":
        return rgb[1200:2000]  # a third of the tissue cores, for speed
    return rgb


def load_reference_mask(name):
    return np.asarray(Image.open(SHARED / "overviews" / name)) > 0


def make_overview(background, texture, noise_std=0):
    """Return a 20 x 25-patch overview, with `texture` in rows 5 to 14 and columns 6 to 15."""
    rgb = np.random.default_rng(0).normal(background, noise_std, (160, 200, 3))
    rgb[40:120, 48:128] = texture
    return rgb.clip(0, 255).astype(np.uint8)


def apply_tint(rgb, tint):
    return (rgb * np.array(tint)).astype(np.uint8)


def average_per_patch(mask):
    row_count, column_count = (length // 8 for length in mask.shape)
    cropped = mask[: 8 * row_count, : 8 * column_count]
    return cropped.reshape(row_count, 8, column_count, 8).mean((1, 3))


def compute_patch_mask(rgb):
    """Return which patches of the overview `rgb` are kept, as bool (rows, columns)."""
    return average_per_patch(segment_tissue(rgb)) > 1 / 8


@functools.cache
def get_real_patch_mask(name):
    return compute_patch_mask(load_overview(name))


def compute_changed_fraction(expected, actual):
    """Return the number of patches added or removed, relative to the number in `expected`."""
    return (expected ^ actual).sum() / expected.sum()


def compute_background_fraction(name, patch_mask):
    """Return the fraction of kept patches outside OUTLINES, or else with no stained pixel."""
    rgb = load_overview(name)
    if name in OUTLINES:
        image = Image.new("1", (rgb.shape[1], rgb.shape[0]))
        draw = ImageDraw.Draw(image)
        for outline in OUTLINES[name].split("/"):
            draw.polygon([int(number) for number in outline.replace(",", " ").split()], 1)
        is_tissue = np.asarray(image)
    else:
        is_tissue = rgb[..., 1] < 215
    is_background = average_per_patch(is_tissue) == 0
    return (patch_mask & is_background).sum() / patch_mask.sum()


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("name", [*OUTLINES, *CLEAN_BACKGROUND_OVERVIEWS])
def test_segment_tissue_with_tinted_real_overview_changes_under_5_percent_of_patches(name):
    rgb = load_overview(name)
    tints = TINTS if rgb.size < 10**6 else [(1, 0.85, 1), (0.85, 1, 0.85), TINTS[-1]]
    for tint in tints:
        patch_mask = compute_patch_mask(apply_tint(rgb, tint))
        assert compute_changed_fraction(get_real_patch_mask(name), patch_mask) < 0.05


@needs_data
@pytest.mark.parametrize("name", [*OUTLINES, *CLEAN_BACKGROUND_OVERVIEWS])
@pytest.mark.slow
def test_segment_tissue_with_real_overview_keeps_under_5_percent_background(name):
    assert compute_background_fraction(name, get_real_patch_mask(name)) < 0.05


@needs_data
def test_segment_tissue_with_real_overview_matches_published_mask():
    expected = load_reference_mask("hs2p_tissue_mask.tif")
    mask = segment_tissue(load_overview("hs2p_slide.jpg"))
    assert (mask & expected).sum() / (mask | expected).sum() >= 0.95


@needs_data
@pytest.mark.slow
def test_segment_tissue_with_real_black_pen_excludes_ink():
    is_ink = load_reference_mask("pen_black_mask.png")
    mask = segment_tissue(load_overview("pen_black.png"))
    assert not mask[is_ink].any()
    assert not (average_per_patch(mask) > 1 / 8).any()


@needs_data
def test_segment_tissue_with_real_blue_pen_excludes_ink():
    rgb = load_overview("wsi-blue-pen.png")
    is_ink = rgb[..., 1].astype(int) - rgb[..., 0] > 40
    assert segment_tissue(rgb)[is_ink].mean() < 0.1


@needs_data
def test_segment_tissue_with_real_tissue_microarray_keeps_stained_pixels():
    rgb = load_overview("tma_spots.jpeg")
    is_stained = rgb[..., 0].astype(int) - rgb[..., 1] > 20
    assert segment_tissue(rgb)[is_stained].mean() > 0.9


@needs_data
@pytest.mark.parametrize(
    "name, box, min_fraction",
    [  # the boxes are model-labelled
        ("camelyon_jpeg.dcm", (300, 160, 420, 400), 0.95),  # fat
        ("pen_green.png", (200, 540, 540, 640), 0.9),  # fat
        ("pen_green.png", (100, 600, 250, 760), 0.85),  # the palest fat
        ("ihc_streaks.png", (1000, 190, 1140, 260), 0.8),  # almost unstained
        ("ihc_streaks.png", (680, 296, 872, 360), 1),  # DAB
        ("ihc_streaks.png", (568, 408, 616, 440), 1),  # haematoxylin only
        ("ihc_streaks.png", (1008, 128, 1032, 144), 0.5),  # a fragment
    ],
)
def test_segment_tissue_with_real_fat_or_pale_tissue_keeps_it(name, box, min_fraction):
    left, top, right, bottom = (edge // 8 for edge in box)
    assert get_real_patch_mask(name)[top:bottom, left:right].mean() >= min_fraction


@pytest.mark.parametrize(
    "background",
    [
        BACKGROUND_COLOUR,
        (255, 255, 255),
        (240, 232, 215),
        (227, 223, 229),
        (215, 222, 235),
        (200, 200, 200),
    ],
)
@pytest.mark.parametrize(
    "texture, noise_std",
    [
        (TISSUE_COLOUR, 0),
        (make_tissue_image(80), 0),
        (make_tissue_image(80), 2),
        ((150, 100, 60), 1),
    ],
)
@pytest.mark.slow
def test_segment_tissue_with_any_background_and_tint_keeps_same_patches(
    background, texture, noise_std
):
    rgb = make_overview(background, texture, noise_std)
    expected = np.zeros((20, 25), bool)
    expected[5:15, 6:16] = True
    for tint in [NO_TINT, *TINTS]:
        assert compute_changed_fraction(expected, compute_patch_mask(apply_tint(rgb, tint))) < 0.05


@pytest.mark.parametrize("has_tissue", [False, True])
@pytest.mark.parametrize("is_unscanned_area_tinted", [False, True])
@pytest.mark.slow
def test_segment_tissue_with_unscanned_area_uses_scanned_background(
    has_tissue, is_unscanned_area_tinted
):
    background = (241, 236, 239)
    scanned_area = make_overview(background, make_tissue_image(80) if has_tissue else background)
    for tint in [NO_TINT, *TINTS]:
        rgb = np.full((400, 400, 3), 255, np.uint8)
        if is_unscanned_area_tinted:
            rgb = apply_tint(rgb, tint)
        rgb[:160, :200] = apply_tint(scanned_area, tint)
        assert compute_patch_mask(rgb).sum() == (100 if has_tissue else 0)


@pytest.mark.parametrize("name", ["constant", "noisy", pytest.param("real", marks=needs_data)])
@pytest.mark.parametrize("unscanned_row_count", [0, 3])
def test_segment_tissue_without_background_keeps_all_patches(name, unscanned_row_count):
    if name == "constant":
        image = np.full((160, 160, 3), TISSUE_COLOUR)
    elif name == "noisy":
        image = np.asarray(make_tissue_image(160))
    else:
        image = load_overview("hs2p_slide.jpg")[200:360, 440:600]
    patch_masks = []
    for tint in [NO_TINT, *TINTS]:
        rgb = apply_tint(image, tint)
        rgb[160 - unscanned_row_count :] = 255
        patch_masks.append(compute_patch_mask(rgb))
    min_fraction = 0.9 if name == "real" else 1  # the real image has empty gland lumina
    assert patch_masks[0].mean() >= min_fraction
    assert max(compute_changed_fraction(patch_masks[0], mask) for mask in patch_masks) < 0.05


def test_segment_tissue_with_artefacts_keeps_only_small_faint_and_fatty_tissue():
    image = Image.new("RGB", (400, 400), BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(image)
    draw.rectangle((16, 16, 20, 20), fill=TISSUE_COLOUR)  # smaller than a patch
    draw.rectangle((64, 16, 127, 79), fill=(238, 226, 236))  # faint
    for offset in range(0, 65, 5):  # fat: thin walls around empty cells
        draw.line((160 + offset, 16, 160 + offset, 80), fill=(232, 205, 225))
        draw.line((160, 16 + offset, 224, 16 + offset), fill=(232, 205, 225))
    pen_colours = [(25, 25, 30), (30, 90, 190), (40, 150, 110), (220, 45, 60)]
    coverslip_edge_colour = (150, 150, 152)
    for index, colour in enumerate([*pen_colours, coverslip_edge_colour]):
        draw.line((0, 160 + 30 * index, 400, 170 + 30 * index), fill=colour, width=9)
    draw.arc((20, 320, 120, 390), 0, 360, (235, 130, 145), 2)  # thin red pen

    expected = {(16, 16)}
    for left in 64, 160:
        expected.update(itertools.product(range(left, left + 64, 8), range(16, 80, 8)))
    coords = select_patches(segment_tissue(np.asarray(image)), 8)
    assert expected <= set(map(tuple, coords.tolist()))
    assert coords[:, 1].max() < 100


def test_segment_tissue_with_faint_smear_excludes_it():
    rgb = make_overview(BACKGROUND_COLOUR, TISSUE_COLOUR, 1)
    rgb[:, 150:190] -= np.uint8([3, 9, 5])
    assert compute_patch_mask(rgb).sum() == 100


def test_segment_tissue_in_row_blocks_matches_single_block(monkeypatch):
    rng = np.random.default_rng(0)
    rgb = np.full((1100, 96, 3), BACKGROUND_COLOUR, np.uint8)
    stain_amount = rng.exponential(1, (750, 64, 1)) * rng.uniform(0, 1, (750, 1, 1))
    rgb[300:1050, 16:80] = BACKGROUND_COLOUR - stain_amount * (3, 6, 4)
    assert len(rgb) > 2 * tissue.ROW_BLOCK_HEIGHT
    actual = segment_tissue(rgb)
    monkeypatch.setattr(tissue, "ROW_BLOCK_HEIGHT", len(rgb))
    expected = segment_tissue(rgb)
    assert expected.any()
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("value", [0, 128, 243, 255])
def test_select_patches_with_blank_single_patch_slide_is_empty(value):
    mask = segment_tissue(np.full((8, 8, 3), value, np.uint8))
    assert len(select_patches(mask, 256)) == 0


def test_build_patch_grid_with_background_in_one_corner_excludes_it(tmp_path):
    pixels = np.full((1024, 1024, 3), (150, 60, 140), np.uint8)
    pixels[512:, 512:] = BACKGROUND_COLOUR
    slide = open_slide(write_tiff(tmp_path / "a.tiff", [pixels], 0.5))
    coords = build_patch_grid(slide, 128).coords
    assert len(coords) == 12
    assert not (coords >= 512).all(1).any()
