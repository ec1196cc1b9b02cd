"""Parse the objects of a file that QuPath exported: GeoJSON, plain or in a ZIP or gzip archive."""

import gzip
import json
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data import InputError

DETECTION_ID_PREFIXES = ("PathDetection", "PathCell", "PathTile", "TMACore")  # before QuPath 0.4
READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error)
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


class Feature(NamedTuple):
    class_name: str  # empty if it has none
    name: str  # the object's own
    polygons: list[list[np.ndarray]]  # each a shell and then its holes, as (n, 2) vertices
    skip_reason: str = ""


def read_features(path: str | Path) -> list[Feature]:
    """Read a feature, a list of features or a FeatureCollection. Raises InputError otherwise."""
    try:
        content = json.loads(_read_document(Path(path)))
        features = content if isinstance(content, list) else content.get("features", [content])
        return [_parse_feature(feature) for feature in features]
    except READ_ERRORS + PARSE_ERRORS as error:
        raise InputError(
            f"cannot read {path} ({type(error).__name__}: {error}). "
            "In QuPath, use File > Export objects as GeoJSON"
        ) from None


def _read_document(path: Path) -> bytes:
    if path.suffix.lower() == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix.lower() != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        names = [name for name in names if not name.endswith("/")]
        if len(names) != 1:
            raise ValueError(f"the archive must hold one file, and holds {len(names)}")
        return archive.read(names[0])


def _parse_feature(feature: dict) -> Feature:
    properties = feature.get("properties") or {}
    geometry = feature["geometry"] or {}
    class_name = _parse_class_name(properties.get("classification") or "")
    name = str(properties.get("name") or "").strip()
    object_type = properties.get("objectType", properties.get("object_type", "annotation"))
    if object_type != "annotation" or str(feature.get("id")).startswith(DETECTION_ID_PREFIXES):
        return Feature("", "", [], skip_reason="detections")
    if geometry.get("type") not in ("Polygon", "MultiPolygon") or not geometry["coordinates"]:
        return Feature("", "", [], skip_reason="not a polygon")
    if class_name == "Region*":  # QuPath's built-in class for a region of interest
        return Feature("", "", [], skip_reason="no class")

    polygons = geometry["coordinates"]
    if geometry["type"] == "Polygon":
        polygons = [polygons]
    parsed_polygons = [[_parse_ring(ring) for ring in rings] for rings in polygons if rings]
    return Feature(class_name, name, parsed_polygons)


def _parse_class_name(classification: str | dict) -> str:
    """Accept "A", {"name": "A"}, or {"names": ["A", "B"]} for the derived class "A: B".

    GeoPandas and GDAL save such an object again as a string of JSON.
    """
    if isinstance(classification, str) and classification.lstrip().startswith("{"):
        classification = dict(json.loads(classification))
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", []))
    return classification.strip()


def _parse_ring(ring: list[list[float]]) -> np.ndarray:
    """Return (n, 2) vertices. Raises if a vertex is not finite or has under two coordinates."""
    return np.asarray_chkfinite(ring, float)[:, [0, 1]]
