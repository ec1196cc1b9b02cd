"""Parsing QuPath's GeoJSON, and labelling patches. The oracle is matplotlib's point-in-polygon."""

import gzip
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.path import Path
from slide_helpers import make_grid_coords, read_annotations

from data import InputError
from slides.annotations import label_patches
from slides.reader import Slide

SLIDE = Slide("a.svs", 0.5, ((4000, 4000),), (1,), (0, 0, 4000, 4000))


def make_box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def make_star(rng, centre, radius, vertex_count=12):
    """Return a closed star-shaped ring with random radii and a random orientation."""
    orientation = rng.choice([1, -1])
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)[::orientation]
    radii = radius * rng.uniform(0.6, 1, (vertex_count, 1))
    vertices = (centre + radii * np.stack([np.cos(angles), np.sin(angles)], 1)).tolist()
    return [*vertices, vertices[0]]


def make_feature(classification, *coordinates, geometry_type="Polygon", **properties):
    return {
        "type": "Feature",
        "geometry": {"type": geometry_type, "coordinates": list(coordinates)},
        "properties": {"classification": classification, **properties},
    }


def get_labelled_cells(annotations):
    """Return each class's patches as (column, row), on a grid of 100-pixel patches."""
    coords = make_grid_coords(10, 10, 100)
    masks = label_patches(annotations, coords, 100)
    return {name: set(map(tuple, coords[mask] // 100)) for name, mask in masks.items()}


@pytest.fixture
def parse_geojson(tmp_path):
    """A function that writes text or a JSON value to a.geojson, and reads its annotations."""

    def write_and_read(content, slide=SLIDE, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (tmp_path / "a.geojson").write_text(text, encoding)
        return read_annotations(tmp_path / "a.geojson", slide)

    return write_and_read


@pytest.mark.parametrize(
    "classification",
    [
        "Tumör: A",
        {"name": "Tumör: A", "colorRGB": -1},
        {"names": ["Tumör", "A"]},
        '{"name": "Tumör: A"}',
    ],
)
def test_read_annotations_in_each_format_gives_same_labels(parse_geojson, classification):
    feature = make_feature(classification, make_box(100, 0, 200, 100), objectType="annotation")
    for content in feature, [feature], {"type": "FeatureCollection", "features": [feature]}:
        annotations = parse_geojson(content, encoding="utf-8-sig")
        assert get_labelled_cells(annotations) == {"Tumör: A": {(1, 0)}}


def test_read_annotations_with_mixed_objects_counts_skipped_and_merges_spellings(parse_geojson):
    square = make_box(0, 0, 100, 100)
    annotations = parse_geojson(
        [
            make_feature("Tumour", square),
            make_feature("tumour ", make_box(200, 0, 300, 100)),
            make_feature("tiny", make_box(500, 5, 510, 9)),
            make_feature(None, square),
            make_feature("", square) | {"properties": None},
            make_feature("x", 5, 5, geometry_type="Point"),
            make_feature("x", *square, geometry_type="LineString"),
            {"geometry": None},
            make_feature("x", square, objectType="detection"),
            make_feature("x", square, objectType="tile"),
            make_feature("x", square, objectType="cell"),
        ]
    )
    assert annotations.classes == ["Tumour", "tiny"]
    assert annotations.skipped == {"no class": 2, "not a polygon": 3, "detections": 3}
    assert get_labelled_cells(annotations) == {"Tumour": {(0, 0), (2, 0)}, "tiny": set()}


def test_label_patches_without_features_is_empty(parse_geojson):
    assert get_labelled_cells(parse_geojson([])) == {}


def test_label_patches_with_holes_and_overlaps_keeps_only_single_class_patches(parse_geojson):
    polygon_with_hole = [make_box(0, 0, 300, 100), make_box(150, 40, 152, 42)]
    plain_polygon = [make_box(0, 200, 150, 300)]
    annotations = parse_geojson(
        [
            make_feature("a", polygon_with_hole, plain_polygon, geometry_type="MultiPolygon"),
            make_feature("a", make_box(150, 200, 200, 300)[::-1]),  # adjacent, and anticlockwise
            make_feature("a", make_box(0, 400, 300, 500)),
            make_feature("b", make_box(199, 400, 400, 500)),  # overlaps class a
            make_feature("b", make_box(300, 0, 400, 100)),  # shares only an edge with class a
        ]
    )
    expected = {"a": {(0, 0), (2, 0), (0, 2), (1, 2), (0, 4)}, "b": {(3, 4), (3, 0)}}
    assert get_labelled_cells(annotations) == expected


def test_read_annotations_with_offset_bounds_is_relative_to_scanned_area(parse_geojson):
    slide = replace(SLIDE, bounds=(300, 200, 600, 600))
    annotations = parse_geojson(make_feature("a", make_box(0, 0, 100, 100)), slide)
    assert get_labelled_cells(annotations) == {"a": {(3, 2)}}
    with pytest.raises(InputError, match="a.geojson.*outside.*a.svs"):
        parse_geojson(make_feature("a", make_box(700, 0, 800, 100)), slide)


@pytest.mark.parametrize("box", [(4000, 0, 4100, 99), (-99, -99, -1, 99), (0, 0, 8000, 8000)])
def test_read_annotations_with_polygon_outside_slide_raises(parse_geojson, box):
    with pytest.raises(InputError, match="a.geojson.*outside"):
        parse_geojson([make_feature("a", make_box(*box))])


def test_read_annotations_with_polygon_slightly_past_edge_succeeds(parse_geojson):
    annotations = parse_geojson(make_feature("a", make_box(-50, -50, 100, 100)))
    assert get_labelled_cells(annotations) == {"a": {(0, 0)}}


INVALID_DOCUMENTS = ["", "<xml/>", "3", "null", {"a": 1}, [1], {"features": 3}]
INVALID_RINGS = [[], [1, 2], [[1], [2]], [[0, 0], [1]], [["x", 0]], make_box(0, 0, 9, float("nan"))]


@pytest.mark.parametrize(
    "content",
    [
        *INVALID_DOCUMENTS,
        make_feature(3, make_box(0, 0, 9, 9)),
        *(make_feature("a", ring) for ring in INVALID_RINGS),
    ],
)
def test_read_annotations_with_invalid_content_raises(parse_geojson, content):
    with pytest.raises(InputError, match="a.geojson.*Export"):
        parse_geojson(content)


def test_read_annotations_with_missing_file_raises(tmp_path):
    with pytest.raises(InputError, match="missing.json"):
        read_annotations(tmp_path / "missing.json", SLIDE)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_label_patches_with_random_polygons_matches_matplotlib(parse_geojson, seed):
    rng = np.random.default_rng(seed)
    # The oracle samples a 200 x 200 image at 16 points per pixel along each row.
    points = (make_grid_coords(3200, 200, 1) + 0.5) / (16, 1)
    is_inside = np.zeros((2, len(points)), bool)
    features = []
    for class_index in 0, 0, 0, 1, 1:
        centre = rng.uniform(30, 170, 2)
        shell = make_star(rng, centre, 60)
        hole = make_star(rng, centre, 12)
        features.append(make_feature("ab"[class_index], shell, hole))
        is_in_hole = Path(hole).contains_points(points)
        is_inside[class_index] |= Path(shell).contains_points(points) & ~is_in_hole
    coverage = is_inside.reshape(2, 20, 10, 20, 160).mean((2, 4)).reshape(2, -1)

    masks = label_patches(parse_geojson(features), make_grid_coords(20, 20, 10), 10)
    for class_index, name in enumerate("ab"):
        expected = (coverage[class_index] == 1) & (coverage[1 - class_index] == 0)
        assert not (masks[name] & ~expected).any()
        # The oracle can miss a vertex that lies between its sample points.
        assert masks[name].sum() >= max(1, expected.sum() - 1)


@pytest.mark.slow
def test_label_patches_with_200000_vertices_matches_exact_circle(parse_geojson):
    angles = np.linspace(0, 2 * np.pi, 200_000)
    circle = 40_000 + 39_000 * np.stack([np.cos(angles), np.sin(angles)], 1)
    slide = replace(SLIDE, bounds=(0, 0, 81_000, 81_000))
    annotations = parse_geojson(make_feature("a", circle.tolist()), slide)
    coords = make_grid_coords(317, 317, 256)
    farthest_corner = np.maximum(abs(coords - 40_000), abs(coords + 256 - 40_000))
    distance = np.hypot(*farthest_corner.T)
    mask = label_patches(annotations, coords, 256)["a"]
    assert mask[distance < 38_999].all()
    assert not mask[distance > 39_001].any()


@pytest.mark.parametrize("suffix", [".geojson.gz", ".geojson.zip"])
def test_read_annotations_from_archive_gives_same_labels(suffix, tmp_path):
    content = json.dumps([make_feature("a", make_box(0, 0, 100, 100))]).encode()
    path = tmp_path / f"a{suffix}"
    path.write_bytes(gzip.compress(content))
    if suffix.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.geojson", content)
    assert get_labelled_cells(read_annotations(path, SLIDE)) == {"a": {(0, 0)}}
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(InputError, match="cannot read"):
        read_annotations(path, SLIDE)


@pytest.mark.parametrize("kind", ["Cell", "Tile", "Detection"])
def test_read_annotations_with_type_in_id_skips_detections(parse_geojson, kind):
    region = make_feature("a", make_box(0, 0, 100, 100)) | {"id": "PathAnnotationObject"}
    detection = make_feature("b", make_box(5, 5, 9, 9)) | {"id": f"Path{kind}Object"}
    assert get_labelled_cells(parse_geojson([region, detection])) == {"a": {(0, 0)}}


@pytest.mark.parametrize(
    "classes, names, expected",
    [
        ([None, None], ["a", "b"], {"a", "b"}),
        (["a", None], ["b", "A"], {"a"}),
        (["a", None], ["", "region of interest"], {"a"}),
        ([None, None], ["Gleason 3", "Gleason 4"], {"Gleason 3", "Gleason 4"}),
        ([None, None], ["Annotation 1", "Annotation 2"], set()),
    ],
)
def test_read_annotations_without_class_uses_only_names_of_classes(
    parse_geojson, classes, names, expected
):
    boxes = make_box(0, 0, 100, 100), make_box(200, 0, 300, 100)
    features = [make_feature(c, box, name=name) for c, box, name in zip(classes, boxes, names)]
    assert set(parse_geojson(features).classes) == expected


@pytest.mark.parametrize("names", ["ab", "aba", "abca", "aab", "abb"])
def test_label_patches_with_nested_regions_uses_innermost_class(parse_geojson, names):
    boxes = [make_box(0, 0, 100 * (5 - depth), 100) for depth in range(len(names))]
    features = [make_feature(name, box) for name, box in zip(names, boxes)]
    expected = {name: set() for name in names}
    for column in range(5):
        expected[names[min(4 - column, len(names) - 1)]].add((column, 0))
    for order in (features, features[::-1]):
        assert get_labelled_cells(parse_geojson(order)) == expected


def test_label_patches_with_regions_that_are_not_nested_keeps_conflicts(parse_geojson):
    outer = make_box(0, 0, 400, 100)
    inner = make_box(100, 0, 300, 100)
    duplicated = [make_feature("a", outer), make_feature("b", outer)]
    ignored = [make_feature("Ignore*", outer), make_feature("b", inner)]
    over_hole = [make_feature("a", outer, make_box(150, 0, 200, 100)), make_feature("b", inner)]
    for features in (duplicated, ignored, over_hole):
        assert get_labelled_cells(parse_geojson(features))["b"] == set()


def test_label_patches_with_named_region_of_no_class_cuts_it_out(parse_geojson):
    features = [
        make_feature(None, make_box(0, 0, 500, 200), name="whole section"),
        make_feature("a", make_box(0, 0, 300, 100)),
        make_feature(None, make_box(100, 0, 200, 100), name="b"),
    ]
    annotations = parse_geojson(features)
    assert get_labelled_cells(annotations) == {"a": {(0, 0), (2, 0)}}
    assert annotations.skipped["no class, named b"] == 1
