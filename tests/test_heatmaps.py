"""Rendered images and GeoJSON of a slide's predictions."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.path import Path
from PIL import Image, ImageDraw
from scipy import ndimage
from slide_helpers import make_grid_coords, read_annotations, record_calls

from slides import heatmaps
from slides.annotations import label_patches
from slides.reader import Slide
from slides.tissue import PatchGrid

SLIDE = Slide("a.mrxs", 0.5, ((20480, 10240),), (1,), (5000, 2000, 8000, 4000))
WHITE_THUMBNAIL = Image.new("RGB", (640, 320), "white")


@pytest.fixture
def get_drawn_texts(monkeypatch):
    """A function that returns every string that Pillow has drawn during the test."""
    calls = record_calls(monkeypatch, ImageDraw.ImageDraw, "text")
    return lambda: [text for _self, _position, text, *_ in calls]


@pytest.mark.parametrize("seed", range(3))
def test_encode_geojson_with_random_classes_is_valid_and_round_trips(tmp_path, seed):
    class_names = ["a", 'tu"mör', "unused"]
    class_map = np.random.default_rng(seed).choice(3, (16, 32), p=[0.65, 0.25, 0.1])
    is_tissue = class_map < 2  # 2 marks background
    coords = make_grid_coords(32, 16, 256)[is_tissue.ravel()] + (4864, 1792)
    predictions = class_map[is_tissue]
    content = heatmaps.encode_geojson(np.eye(3)[predictions], class_names, coords, 256, SLIDE)

    (tmp_path / "a.geojson").write_bytes(content)
    masks = label_patches(read_annotations(tmp_path / "a.geojson", SLIDE), coords, 256)
    assert list(masks) == class_names[:2]
    for class_index, mask in enumerate(masks.values()):
        assert np.array_equal(mask, predictions == class_index)

    collection = json.loads(content)
    assert collection["type"] == "FeatureCollection"
    centres = coords + 128 - SLIDE.bounds[:2]
    for class_index, feature in enumerate(collection["features"]):
        classification = feature["properties"]["classification"]
        assert classification["name"] == class_names[class_index]
        assert len(classification["color"]) == 3
        polygons = feature["geometry"]["coordinates"]
        _, component_count = ndimage.label(class_map == class_index)
        assert len(polygons) == component_count
        containing_count = np.zeros(len(coords), int)
        for shell, *holes in polygons:
            for ring in shell, *holes:
                assert ring[0] == ring[-1]
                assert len(set(map(tuple, ring))) == len(ring) - 1 >= 4  # no repeated vertex
            containing_count += Path(shell).contains_points(centres)
            for hole in holes:
                containing_count -= Path(hole).contains_points(centres)
        assert np.array_equal(containing_count, predictions == class_index)


@pytest.mark.slow
def test_encode_geojson_with_100000_patch_checkerboard_is_under_8_mb():
    coords = make_grid_coords(400, 250, 512)
    slide = replace(SLIDE, bounds=(0, 0, 204_800, 128_000))
    checkerboard = np.eye(2)[coords.sum(1) // 512 % 2]  # the worst case: one polygon per patch
    assert len(heatmaps.encode_geojson(checkerboard, ["a", "b"], coords, 512, slide)) < 8e6


def test_render_classes_with_offset_bounds_crops_and_has_correct_legend_and_scale(get_drawn_texts):
    thumbnail = WHITE_THUMBNAIL.copy()
    ImageDraw.Draw(thumbnail).rectangle((0, 0, 150, 320), "black")  # outside the scanned area
    class_names = ["normal", "tumour"]
    probabilities = np.eye(2)
    coords = np.array([[5000, 2000], [12000, 5000]])
    image = heatmaps.render_classes(
        thumbnail, probabilities, class_names, coords, 1000, 20480, SLIDE
    )
    rgb = np.asarray(image, int)
    heatmap = rgb[16:416, 16:816]  # 8000 x 4000 level-0 pixels, downsampled by 10
    legend = rgb[:, 816:]

    expected_mask = np.zeros((400, 800), bool)
    expected_mask[:100, :100] = True
    expected_mask[300:, 700:] = True
    assert np.array_equal((heatmap < 255).any(2), expected_mask)

    geojson = heatmaps.encode_geojson(probabilities, class_names, coords, 1000, SLIDE)
    corner_pixels = [heatmap[0, 0], heatmap[-1, -1]]
    for feature, pixel in zip(json.loads(geojson)["features"], corner_pixels, strict=True):
        colour = np.array(feature["properties"]["classification"]["color"])
        assert (legend == colour).all(2).sum() > 200
        assert np.allclose(255 - pixel, (255 - colour) * 180 / 255, atol=1)
    assert get_drawn_texts()[-3:] == ["normal", "tumour", "1 mm"]
    scale_bar_width = (rgb[416:] == 0).all(2).sum(1).max()
    assert scale_bar_width == 1000 / SLIDE.mpp / 10


def test_render_attention_with_highest_weight_is_red_and_captioned(get_drawn_texts):
    coords = make_grid_coords(3, 1, 1000) + (5000, 2000)
    weights = np.array([0.3, 0.6, 0.1])
    image = heatmaps.render_attention(WHITE_THUMBNAIL, weights, coords, 1000, 20480, SLIDE)
    pixels = [image.getpixel((x, 60)) for x in (60, 160, 260)]
    redness = [red - blue for red, _, blue in pixels]
    assert redness[1] > redness[0] > 0 > redness[2]
    assert "Red is attention, not tumour." in get_drawn_texts()


@pytest.mark.parametrize(
    "width, height", [(16, 16), (300, 90_000), (250_000, 100_000), (90_000, 20)]
)
def test_render_classes_with_30_unusual_names_fits_any_slide(get_drawn_texts, width, height):
    names = ["x" * 200 + "1", "x" * 200 + "2", "腫瘍", "正常", "Tumör", *map(str, range(25))]
    slide = replace(SLIDE, bounds=(0, 0, width, height))
    column_count = math.ceil(width / 1024)
    row_count = math.ceil(height / 1024)
    coords = make_grid_coords(column_count, row_count, 1024)[:50]
    overview = np.full((row_count * 8, column_count * 8, 3), 240, np.uint8)
    mask = np.ones(overview.shape[:2], bool)
    grid = PatchGrid(coords, 1024, column_count * 1024, 0, overview, mask)
    probabilities = np.random.default_rng(0).dirichlet(np.ones(30), len(coords))
    thumbnail = heatmaps.render_thumbnail(grid)
    image = heatmaps.render_classes(
        thumbnail, probabilities, names, coords, 1024, grid.width, slide
    )

    assert max(image.size) < 4000
    assert len(set(get_drawn_texts())) == 33  # 30 names, 2 title lines and the scale bar's length
    class_colours = {heatmaps._get_class_colour(index) for index in range(30)}
    assert len(class_colours) == 30
    assert class_colours <= {colour for _, colour in image.getcolors(10**6)}
    # White margins at the bottom and right show that nothing is clipped.
    assert (np.asarray(image)[-4:] == 255).all()
    assert (np.asarray(image)[:, -4:] == 255).all()
    assert heatmaps.render_tissue(grid).size == thumbnail.size
