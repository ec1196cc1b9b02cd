"""Turn QuPath's annotations into regions by class, and label the patches that lie inside them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data import InputError, normalise_name
from slides.geojson import Feature
from slides.reader import Slide

COVERAGE_TOLERANCE = 1e-7  # rounding error in the covered fraction of a patch
NESTING_TOLERANCE = 1e-3  # the fraction of a nested region that may lie outside its container
NESTING_SCANLINES = 256  # on which that fraction is measured
GENERIC_NAME_PATTERN = r"(annotation|region|roi|area|polygon|object|layer)?[\W_\d]*"
MAX_CROSSING_TESTS = 2**21  # (edge, scanline) pairs tested at a time, to bound memory


class Annotations(NamedTuple):
    """The annotated polygons of one slide, by class."""

    classes: list[str]  # each in its first spelling in the file
    # Per class, (n, 4) rows of level-0 (x0, y0, x1, y1). Shells run clockwise, holes anticlockwise.
    edges: list[np.ndarray]
    skipped: Counter[str]  # the number of skipped objects, by reason


class _Region(NamedTuple):
    class_name: str
    edges: np.ndarray  # (n, 4), of one polygon with its holes


def find_class_names(features: Sequence[Feature]) -> set[str]:
    """The normalised names that make a region without a class one of that name's class.

    They are the classes of a cohort's `features`. If it has none, they are the regions' names,
    except generic ones such as `Annotation 1`.
    """
    class_names = {normalise_name(feature.class_name) for feature in features} - {""}
    names = {normalise_name(feature.name) for feature in features}
    return class_names or {name for name in names if not re.fullmatch(GENERIC_NAME_PATTERN, name)}


def build_annotations(
    features: Sequence[Feature], class_names: Collection[str], path: str | Path, slide: Slide
) -> Annotations:
    """Collect the polygons by class. A region wholly inside another has only its own class.

    Args:
        features: those of the file `path`, in level-0 pixels from the corner of the scanned area.
        class_names: from `find_class_names`.
        slide: the slide that was annotated.

    Raises:
        InputError: a polygon lies outside the slide.
    """
    display_names: dict[str, str] = {}
    regions = []
    skipped: Counter[str] = Counter()
    origin = slide.bounds[:2]
    for feature in features:
        name = feature.class_name or feature.name
        if feature.skip_reason or not name:
            skipped[feature.skip_reason or "no class"] += 1
            continue
        if normalise_name(name) not in class_names:  # it is only cut out of the regions around it
            skipped[f"no class, named {name}"] += 1
            name = ""
        for shell, *holes in feature.polygons:
            _validate_shell(shell, path, slide)
            rings = [_build_edges(shell + origin, is_hole=False)]
            rings += [_build_edges(hole + origin, is_hole=True) for hole in holes]
            display_name = display_names.setdefault(normalise_name(name), name)
            regions.append(_Region(display_name, np.concatenate(rings)))

    edges_by_class: dict[str, list[np.ndarray]] = {name: [] for name in display_names.values()}
    for region, parents in zip(regions, _find_parents(regions)):
        edges_by_class[region.class_name].append(region.edges)
        for parent in parents:
            if not parent.class_name.endswith("*"):  # such a class excludes all that it covers
                edges_by_class[parent.class_name].append(region.edges[:, [2, 3, 0, 1]])  # a hole
    edges_by_class.pop("", None)
    edges = [np.concatenate(class_edges) for class_edges in edges_by_class.values()]
    return Annotations(list(edges_by_class), edges, skipped)


def _find_parents(regions: Sequence[_Region]) -> list[list[_Region]]:
    """For each region, the larger ones that contain it with no other region in between."""
    if len({region.class_name for region in regions}) < 2:
        return [[] for _ in regions]
    lower = np.array([region.edges[:, :2].min(0) for region in regions])  # (regions, 2)
    upper = np.array([region.edges[:, :2].max(0) for region in regions])
    areas = np.array([_compute_signed_area(region.edges) for region in regions])
    containers = []
    for index, region in enumerate(regions):
        is_in_box = ((lower <= lower[index] + 1) & (upper >= upper[index] - 1)).all(1)
        is_larger = areas > (1 + NESTING_TOLERANCE) * areas[index]
        candidates = np.flatnonzero(is_in_box & is_larger).tolist()
        containers.append({i for i in candidates if _is_inside(region.edges, regions[i].edges)})
    direct_containers = [own.difference(*(containers[i] for i in own)) for own in containers]
    return [[regions[index] for index in indices] for indices in direct_containers]


def _is_inside(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether the polygon with the edges `inner` adds no area to that with the edges `outer`."""
    (left, top), (right, bottom) = inner[:, :2].min(0), inner[:, :2].max(0)
    scanlines = top + (bottom - top) * (np.arange(NESTING_SCANLINES) + 0.5) / NESTING_SCANLINES
    y0, y1 = outer[:, 1], outer[:, 3]
    outer = outer[(np.minimum(y0, y1) < bottom) & (np.maximum(y0, y1) > top)]
    inner_length, outer_length, union_length = (
        _measure_interior_length(edges, scanlines, np.array([left]), right - left)[0]
        for edges in (inner, outer, np.concatenate([inner, outer]))
    )
    return bool(union_length - outer_length < NESTING_TOLERANCE * inner_length)


def _compute_signed_area(edges: np.ndarray) -> float:
    """The shoelace formula. With y pointing down, a clockwise ring is positive."""
    x0, y0, x1, y1 = edges.T
    return float((x0 * y1 - x1 * y0).sum() / 2)


def _validate_shell(shell: np.ndarray, path: str | Path, slide: Slide) -> None:
    """Raise `InputError` unless `shell` (n, 2) overlaps the scanned area and stays near it."""
    size = np.array(slide.bounds[2:])
    # A hand-drawn outline, or the last patch of an exported map, may extend past the edge.
    margin = max(size.max() / 10, 256 / slide.mpp)
    lower, upper = shell.min(0), shell.max(0)
    overlaps = (upper > 0) & (lower < size)
    is_within_margin = (lower >= -margin) & (upper <= size + margin)
    if not (overlaps & is_within_margin).all():
        raise InputError(
            f"{path} has a polygon from {lower.round().tolist()} to {upper.round().tolist()}, "
            f"outside the {size.tolist()} pixels of {slide.path}. "
            "Check that it was drawn on this slide"
        )


def _build_edges(ring: np.ndarray, is_hole: bool) -> np.ndarray:
    """Convert (n, 2) vertices to (n, 4) edges: clockwise for a shell, anticlockwise for a hole."""
    edges = np.hstack([ring, np.roll(ring, -1, 0)])
    is_clockwise = _compute_signed_area(edges) > 0
    return edges[:, [2, 3, 0, 1]] if is_clockwise == is_hole else edges


def label_patches(annotations: Annotations, coords: np.ndarray, side: int) -> dict[str, np.ndarray]:
    """Find the patches that lie entirely inside one class and overlap no other class.

    Args:
        annotations: the result of `build_annotations`.
        coords: (n, 2), the level-0 (x, y) of each patch's top left corner.
        side: a patch's side in level-0 pixels.

    Returns:
        A bool (n,) mask for each class name.
    """
    coverage = np.zeros((len(annotations.classes), len(coords)))
    for class_index, edges in enumerate(annotations.edges):
        coverage[class_index] = _compute_coverage(edges, coords, side)
    overlaps_one_class = (coverage > COVERAGE_TOLERANCE).sum(0) == 1
    is_labelled = (coverage > 1 - COVERAGE_TOLERANCE) & overlaps_one_class
    return dict(zip(annotations.classes, is_labelled))


def _compute_coverage(edges: np.ndarray, coords: np.ndarray, side: int) -> np.ndarray:
    """Return the mean fraction of each patch's scanlines that is inside the polygons, as (n,)."""
    coverage = np.zeros(len(coords))
    min_y = edges[:, [1, 3]].min(1)
    max_y = edges[:, [1, 3]].max(1)
    for top in np.unique(coords[:, 1]):
        is_in_row = coords[:, 1] == top
        row_edges = edges[(min_y < top + side) & (max_y > top)]
        scanlines = _select_scanlines(row_edges, top, side)
        chunk_count = min(len(scanlines), 1 + len(row_edges) * len(scanlines) // MAX_CROSSING_TESTS)
        for chunk in np.array_split(scanlines, chunk_count):
            length = _measure_interior_length(row_edges, chunk, coords[is_in_row, 0], side)
            coverage[is_in_row] += length / (side * len(scanlines))
    return coverage


def _select_scanlines(edges: np.ndarray, top: int, side: int) -> np.ndarray:
    """Return the y of the pixel centres to test, for the row of patches that starts at `top`."""
    scanlines = top + 0.5 + np.arange(side)
    x0, y0, x1, y1 = edges.T
    if ((x0 == x1) | (y0 == y1)).all():
        # With axis-aligned edges, coverage changes only at a vertex: test one scanline below each.
        indices = np.searchsorted(scanlines, [top, *y0]).clip(max=side - 1)
        return scanlines[np.unique(indices)]
    return scanlines


def _measure_interior_length(
    edges: np.ndarray, scanlines: np.ndarray, left: np.ndarray, side: float
) -> np.ndarray:
    """Sum the length of `scanlines` inside the polygons, from each x in `left` (n,) to x + side."""
    crosses = (edges[:, 1:2] <= scanlines) != (edges[:, 3:] <= scanlines)  # (edges, scanlines)
    edge_index, scanline_index = np.nonzero(crosses)
    if len(edge_index) == 0:
        return np.zeros(len(left))
    x0, y0, x1, y1 = edges[edge_index].T
    crossing_x = x0 + (scanlines[scanline_index] - y0) * (x1 - x0) / (y1 - y0)

    # Traverse each scanline from left to right. A positive winding number takes the union of
    # polygons that overlap or touch, less their holes. It returns to 0 at the end of each scanline.
    scan_order = np.lexsort((crossing_x, scanline_index))
    crossing_x = crossing_x[scan_order]
    is_inside = np.cumsum(np.sign(y0 - y1)[scan_order]) > 0
    transitions = np.diff(is_inside.astype(int), prepend=0)  # +1 on entry, -1 on exit

    # Integrate the number of interior scanlines over x, then evaluate it at each patch's sides.
    x_order = np.argsort(crossing_x)
    x = crossing_x[x_order]
    interior_count = np.cumsum(transitions[x_order])[:-1]  # between consecutive values of x
    integral = np.cumsum([0, *(interior_count * np.diff(x))])
    return np.interp(left + side, x, integral) - np.interp(left, x, integral)
