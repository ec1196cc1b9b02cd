"""Render a slide's tissue, attention and predicted classes, and encode the classes as GeoJSON.

The public functions share these parameters, all in level-0 pixels:
    coords: (n, 2), the (x, y) of each patch's top left corner.
    side: a patch's side.
    width: the width of the area that the thumbnail covers (`PatchGrid.width`).
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from slides.reader import Slide
from slides.tissue import PatchGrid

Colour = tuple[int, ...]  # (red, green, blue)
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Point = tuple[int, int]  # (x, y) in units of patches
Edge = tuple[int, int, int]  # a unit edge: its start (x, y), and an index into DIRECTIONS

# Okabe and Ito's colour-blind-safe palette.
CLASS_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#f0e442", "#cc79a7", "#56b4e9"]
ATTENTION_COLOURS = {"highest": (210, 20, 30), "median": (250, 240, 170), "lowest": (40, 80, 200)}
OVERLAY_ALPHA = 180  # opacity of a patch's colour, out of 255
MIN_IMAGE_SIDE, MAX_IMAGE_SIDE = 800, 2000  # limits on a heatmap's longer side, in pixels
DIRECTIONS = [(1, 0), (0, 1), (-1, 0), (0, -1)]  # clockwise, with y pointing down


def render_thumbnail(grid: PatchGrid) -> Image.Image:
    """Resize `grid.overview` for display. Small ones are enlarged, to separate the grid lines."""
    height, width = grid.overview.shape[:2]
    scale = min(4, MAX_IMAGE_SIDE / max(width, height))
    return Image.fromarray(grid.overview).resize(_scale_size(width, height, scale))


def render_tissue(grid: PatchGrid) -> Image.Image:
    """Render the thumbnail with each patch outlined in dark blue, and the tissue mask in green."""
    image = render_thumbnail(grid)
    draw = ImageDraw.Draw(image, "RGBA")
    boxes = np.hstack([grid.coords, grid.coords + grid.side]) * image.width / grid.width  # (n, 4)
    for box in boxes.round():
        draw.rectangle(box.tolist(), outline=(0, 0, 60, 70))
    mask = Image.fromarray(grid.mask).convert("L").resize(image.size, Image.Resampling.NEAREST)
    image.paste((0, 190, 0), mask=mask.filter(ImageFilter.FIND_EDGES))
    return image


def render_attention(
    thumbnail: Image.Image,
    weights: np.ndarray,
    coords: np.ndarray,
    side: int,
    width: int,
    slide: Slide,
) -> Image.Image:
    """Colour each patch by the rank of its attention weight within the slide.

    `thumbnail` is from `render_thumbnail`, and `weights` is (n,). The result is cropped to the
    scanned area of `slide`, and has a legend and a scale bar.
    """
    sorted_weights = np.sort(weights)
    lower_rank = np.searchsorted(sorted_weights, weights, "left")
    upper_rank = np.searchsorted(sorted_weights, weights, "right")
    quantile = (lower_rank + upper_rank) / (2 * len(weights))  # ties share their mean rank
    channels = zip(*ATTENTION_COLOURS.values())
    colours = np.stack([np.interp(1 - quantile, [0, 0.5, 1], channel) for channel in channels], 1)
    image = _overlay_patches(thumbnail, colours, coords, side, width, slide)
    title = dict.fromkeys(["Red is attention, not tumour.", "It is ranked within the slide."])
    return _add_legend_and_scale_bar(image, title | ATTENTION_COLOURS, slide)


def render_classes(
    thumbnail: Image.Image,
    probabilities: np.ndarray,
    class_names: Sequence[str],
    coords: np.ndarray,
    side: int,
    width: int,
    slide: Slide,
) -> Image.Image:
    """Colour each patch by its predicted class, paler where the top two probabilities are closer.

    `thumbnail` is from `render_thumbnail`, and `probabilities` is (n, len(class_names)). The result
    is cropped to the scanned area of `slide`, and has a legend and a scale bar.
    """
    legend = {name: _get_class_colour(index) for index, name in enumerate(class_names)}
    class_colours = np.array(list(legend.values()))[probabilities.argmax(1)]  # (n, 3)
    margin = np.diff(np.sort(probabilities, 1)[:, -2:])  # (n, 1)
    saturation = 0.4 + 0.6 * margin
    colours = 255 - saturation * (255 - class_colours)
    image = _overlay_patches(thumbnail, colours, coords, side, width, slide)
    title = dict.fromkeys(["Predicted class.", "Paler is less sure."])
    return _add_legend_and_scale_bar(image, title | legend, slide)


def _get_class_colour(index: int) -> Colour:
    if index < len(CLASS_COLOURS):
        return ImageColor.getrgb(CLASS_COLOURS[index])
    hue = index * 137 % 360  # steps of the golden angle keep the hues distinct
    value = 40 + index % 4 * 20
    return ImageColor.getrgb(f"hsv({hue},90%,{value}%)")


def _scale_size(width: int, height: int, scale: float) -> tuple[int, int]:
    return max(1, round(width * scale)), max(1, round(height * scale))


def _overlay_patches(
    thumbnail: Image.Image,
    colours: np.ndarray,
    coords: np.ndarray,
    side: int,
    width: int,
    slide: Slide,
) -> Image.Image:
    """Crop `thumbnail` to the scanned area, convert it to greyscale, and blend `colours` (n, 3)."""
    x, y, scan_width, scan_height = slide.bounds
    thumbnail_scale = thumbnail.width / width
    longer_side = max(scan_width, scan_height)
    scale = np.clip(thumbnail_scale, MIN_IMAGE_SIDE / longer_side, MAX_IMAGE_SIDE / longer_side)
    size = _scale_size(scan_width, scan_height, scale)
    crop_box = [edge * thumbnail_scale for edge in (x, y, x + scan_width, y + scan_height)]
    greyscale = thumbnail.convert("L").transform(
        size, Image.Transform.EXTENT, crop_box, Image.Resampling.BILINEAR, fillcolor=255
    )

    image = greyscale.convert("RGB")
    draw = ImageDraw.Draw(image, "RGBA")
    boxes = (np.hstack([coords, coords + side]) - (x, y, x, y)) * scale  # (n, 4)
    for (left, top, right, bottom), colour in zip(boxes.round(), colours):
        box = (left, top, max(left, right - 1), max(top, bottom - 1))  # Pillow includes both ends
        draw.rectangle(box, fill=(*map(int, colour), OVERLAY_ALPHA))
    return image


def _add_legend_and_scale_bar(
    image: Image.Image, legend: dict[str, Colour | None], slide: Slide
) -> Image.Image:
    """Add `legend` on the right and a scale bar below. A line with no colour has no swatch."""
    em = max(image.size) // 50  # the font size, and the unit of the layout
    font = _load_font(em)
    labels = [_format_label(text, font) for text in legend]
    line_height = round(1.5 * em)
    legend_left = image.width + 2 * em
    bar_top = image.height + 2 * em
    canvas_width = legend_left + 3 * em + round(max(map(font.getlength, labels)))
    canvas_height = max(bar_top + 3 * em, (len(legend) + 2) * line_height)
    canvas = Image.new("RGB", (canvas_width, canvas_height), "white")
    canvas.paste(image, (em, em))
    draw = ImageDraw.Draw(canvas)

    for index, (label, colour) in enumerate(zip(labels, legend.values())):
        top = em + index * line_height
        draw.rectangle((legend_left, top, legend_left + em, top + em), colour or "white")
        text_left = legend_left + line_height if colour else legend_left
        draw.text((text_left, top), label, "black", font)

    image_width_mm = slide.bounds[2] * slide.mpp / 1000
    bar_mm = _select_scale_bar_length(image_width_mm)
    bar_width = max(1, round(image.width * bar_mm / image_width_mm))
    draw.rectangle((em, bar_top, em + bar_width - 1, bar_top + em // 3), "black")
    draw.text((em, bar_top + em // 2), f"{bar_mm:g} mm", "black", font)
    return canvas


def _load_font(size: int) -> Font:
    """Prefer a system font, because Pillow's default font has few glyphs beyond ASCII."""
    for filename in "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf":
        with suppress(OSError):
            return ImageFont.truetype(filename, size)
    return ImageFont.load_default(size)


def _format_label(text: str, font: Font) -> str:
    """Escape characters that `font` lacks, so that labels stay distinct, and shorten to 60."""
    missing_glyph = bytes(font.getmask("\uffff"))
    label = ""
    for character in text:
        is_missing = bytes(font.getmask(character)) == missing_glyph
        label += ascii(character)[1:-1] if is_missing else character
    if len(label) > 60:
        return f"{label[:30]}...{label[-27:]}"
    return label


def _select_scale_bar_length(image_width_mm: float) -> float:
    """Return the largest 1, 2 or 5 times a power of ten within a third of `image_width_mm`."""
    lengths = [digit * 10**exponent for exponent in range(-6, 4) for digit in (1, 2, 5)]
    return max(length for length in lengths if length <= image_width_mm / 3)


# ---- GeoJSON -------------------------------------------------------------------------------------


def encode_geojson(
    probabilities: np.ndarray,
    class_names: Sequence[str],
    coords: np.ndarray,
    side: int,
    slide: Slide,
) -> bytes:
    """Encode a QuPath FeatureCollection with one annotation for each predicted class.

    `probabilities` is (n, len(class_names)), and `coords` must be multiples of `side`. The output
    coordinates are relative to the scanned area of `slide`, as QuPath expects.
    """
    predictions = probabilities.argmax(1)
    features = []
    for class_index in np.unique(predictions):
        cells = {(x, y) for x, y in (coords[predictions == class_index] // side).tolist()}
        # Each polygon is serialised immediately: nested lists need far more memory than text.
        polygons = []
        for rings in _trace_polygons(cells):
            polygon = [(np.array(ring) * side - slide.bounds[:2]).tolist() for ring in rings]
            polygons.append(json.dumps(polygon, separators=(",", ":")))
        classification = {"name": class_names[class_index], "color": _get_class_colour(class_index)}
        properties = json.dumps({"objectType": "annotation", "classification": classification})
        geometry = '{"type":"MultiPolygon","coordinates":[' + ",".join(polygons) + "]}"
        if len(polygons) == 1:  # QuPath 0.5.1 cannot import a MultiPolygon of one
            geometry = '{"type":"Polygon","coordinates":' + polygons[0] + "}"
        features.append(f'{{"type":"Feature","properties":{properties},"geometry":{geometry}}}')
    return ('{"type":"FeatureCollection","features":[' + ",".join(features) + "]}").encode()


def _trace_polygons(cells: set[Point]) -> Iterator[list[list[Point]]]:
    """Yield the shell and then the holes of each 4-connected component. Empties `cells`."""
    while cells:
        component = _pop_component(cells)
        yield _trace_rings(_find_boundary_edges(component))


def _pop_component(cells: set[Point]) -> list[Point]:
    """Remove one 4-connected component from `cells` by breadth-first search, and return it."""
    component = [cells.pop()]
    for x, y in component:  # the list is also the search queue, and grows during iteration
        neighbours = cells & {(x + dx, y + dy) for dx, dy in DIRECTIONS}
        component.extend(neighbours)
        cells.difference_update(neighbours)
    return component


def _find_boundary_edges(component: list[Point]) -> set[Edge]:
    """Return the unit edges of the boundary, directed so that `component` is on their right."""
    edges: set[Edge] = set()
    for x, y in component:
        corners = [(x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)]
        for direction, (start_x, start_y) in enumerate(corners):
            dx, dy = DIRECTIONS[direction]
            reverse_edge = (start_x + dx, start_y + dy, (direction + 2) % 4)
            if reverse_edge in edges:  # shared by two cells, so it is interior
                edges.remove(reverse_edge)
            else:
                edges.add((start_x, start_y, direction))
    return edges


def _trace_rings(edges: set[Edge]) -> list[list[Point]]:
    """Join `edges` into closed rings of corner points. The smallest edge is on the shell."""
    rings = []
    unvisited = set(edges)
    for x, y, direction in sorted(edges):
        ring = []
        while (x, y, direction) in unvisited:
            unvisited.remove((x, y, direction))
            dx, dy = DIRECTIONS[direction]
            x, y = x + dx, y + dy
            # Turn left if possible, so that no ring touches itself, as valid polygons require.
            candidates = [(direction + turn) % 4 for turn in (-1, 0, 1)]  # left, straight, right
            next_direction = next(option for option in candidates if (x, y, option) in edges)
            if next_direction != direction:
                ring.append((x, y))
            direction = next_direction
        if ring:
            rings.append([*ring, ring[0]])
    return rings
