"""Decode TIFF tiles with tifffile, which is faster than OpenSlide and supports more layouts."""

import math
import os
import re
import threading
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import cast
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, RESUNIT, TiffPage

from data import InputError, is_ycbcr_tagged_rgb, validate_bit_depth

CONVERSION_HINT = (
    "Convert it to a tiled 8-bit RGB TIFF with the scanner vendor's software, or with "
    "`bioformats2raw` and `raw2ometiff --rgb`"
)
CACHE_BYTES = 2**28  # decoded pixels cached per page of strips; a tiled page caches a quarter
DEPTH_SAMPLE_TILES = 64
RAW_STRIP_HEIGHT = 64  # rows read at a time from an uncompressed, untiled page
MICRONS_PER_OME_UNIT = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
MICRONS_PER_TIFF_UNIT: dict[int, float] = {RESUNIT.INCH: 25400, RESUNIT.CENTIMETER: 1e4}

JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_END_OF_IMAGE = b"\xff\xd9"
JPEG_MARKER_PATTERN = re.compile(b"\xff[^\x00\xd0-\xd7\xff]")  # not stuffing, restart or fill bytes


class CorruptTileError(Exception):
    """A tile cannot be decoded."""


def read_pyramid(path: str) -> tuple[list[TiffPage], tuple[float, float]]:
    """Read the metadata of the largest image in the TIFF file at `path`.

    Returns:
        One page per pyramid level, finest first, and the microns per pixel of level 0 along
        (x, y). A value that the file does not state is 0.

    Raises:
        InputError: the file is corrupt, is not a TIFF, or is not RGB.
    """
    try:
        with tifffile.TiffFile(path) as file:
            levels = _find_levels(file)
            for page in levels:
                if is_ycbcr_tagged_rgb(page):
                    page.photometric = PHOTOMETRIC.YCBCR
                _ = page.decode  # tifffile builds the decoder on first access, from the open file
            resolution = _parse_resolution(levels[0], file.ome_metadata or "<OME/>")
    except Exception as error:  # tifffile raises many exception types for a corrupt file
        raise InputError(
            f"cannot open {path} ({error}): it is corrupt, or its format is not supported. "
            f"{CONVERSION_HINT}"
        ) from None
    is_colour = levels[0].photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    if not is_colour or levels[0].samplesperpixel not in (3, 4):
        raise InputError(
            f"{path} is fluorescence or otherwise not RGB, and only brightfield slides are "
            f"supported. {CONVERSION_HINT}"
        )
    return levels, resolution


def validate_deep_tiles(path: str, page: TiffPage) -> None:
    """Raise InputError unless a sample of the page's tiles uses all of its 16 bits."""
    scanned = np.flatnonzero(page.databytecounts)
    indices = scanned[:: max(1, len(scanned) // DEPTH_SAMPLE_TILES)]
    try:
        validate_bit_depth(np.concatenate([_decode_segment(path, page, i, False) for i in indices]))
    except CorruptTileError:
        raise InputError(f"{path} has a corrupt 16-bit tile. {CONVERSION_HINT}") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def has_wrong_colour_tag(page: TiffPage) -> bool:
    """Whether `read_pyramid` corrected the page's colour space. OpenSlide trusts the tag."""
    return page.photometric != page.tags.valueof("PhotometricInterpretation", page.photometric)


def _find_levels(file: tifffile.TiffFile) -> list[TiffPage]:
    """Return the largest page (tiled, if any is) and its downsampled copies, finest first."""
    pages = cast(list[TiffPage], list(file.pages))
    base = max(pages, key=lambda page: (page.is_tiled, page.imagewidth * page.imagelength))
    if base.pages:  # SubIFDs, as in OME-TIFF
        candidates = cast(list[TiffPage], list(base.pages))
    elif file.is_svs:
        candidates = [page for page in pages if page.is_tiled]
    else:
        candidates = [page for page in pages if page.is_reduced]

    levels = [base]
    for page in sorted(candidates, key=lambda page: -page.imagewidth):
        if page.imagewidth < levels[-1].imagewidth and _has_same_aspect_ratio(page, base):
            levels.append(page)
    return levels


def _has_same_aspect_ratio(page: TiffPage, base: TiffPage) -> bool:
    """Distinguish a level from a label or macro image, allowing 2 pixels of rounding per side."""
    expected_height = page.imagewidth * base.imagelength / base.imagewidth
    tolerance = 2 + 2 * page.imagelength / page.imagewidth
    return abs(expected_height - page.imagelength) < tolerance


def _parse_resolution(page: TiffPage, ome_xml: str) -> tuple[float, float]:
    """Return (x, y) microns per pixel from the OME-XML, the Aperio description or the TIFF tags."""
    query = f".//{{*}}Pixels[@PhysicalSizeX][@SizeX='{page.imagewidth}']"
    element = ElementTree.fromstring(ome_xml).find(query)
    if element is not None:
        return _parse_ome_pixel_size(element, "X"), _parse_ome_pixel_size(element, "Y")

    aperio_match = re.search(r"\|MPP = ([\d.]+)", page.description)
    if aperio_match:
        return float(aperio_match[1]), 0

    unit_microns = MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, 0)
    mpp_x, mpp_y = (unit_microns / pixels if pixels > 1 else 0 for pixels in page.resolution)
    return mpp_x, mpp_y


def _parse_ome_pixel_size(element: ElementTree.Element, axis: str) -> float:
    size = float(element.get(f"PhysicalSize{axis}", 0))
    unit = element.get(f"PhysicalSize{axis}Unit", "µm")
    return size * MICRONS_PER_OME_UNIT.get(unit, 0)


class TiffTileReader:
    """Thread-safe reader of one TIFF page. A strip is treated as a tile as wide as the page.

    Args:
        path: the TIFF file.
        page: a page from `read_pyramid(path)`.
        strict: also report a JPEG tile as corrupt if it contains 64 consecutive zero bytes. Such
            a tile may be valid, so set this only if OpenSlide is available as a fallback.

    Raises:
        InputError: the pixel format or compression is unsupported, one tile is too large to
            decode in memory, or the file is truncated.
    """

    def __init__(self, path: str, page: TiffPage, strict: bool = False) -> None:
        self.width = page.imagewidth
        self.height = page.imagelength
        self.is_tiled = page.is_tiled
        self.tile_width = page.tilewidth or self.width
        if _is_raw(page):
            self.tile_height = RAW_STRIP_HEIGHT
        else:
            self.tile_height = page.tilelength or min(page.rowsperstrip, self.height)
        tile_bytes = 3 * self.tile_width * self.tile_height
        _validate_page(path, page, tile_bytes)

        # A block of this many rows can be read across the page without evicting its strips:
        # at 3 bytes per pixel, it fills a quarter of the cache.
        self.max_block_height = CACHE_BYTES // (4 * 3 * self.tile_width)
        cache_bytes = CACHE_BYTES // 4 if self.is_tiled else CACHE_BYTES
        cache = lru_cache(maxsize=max(2, cache_bytes // tile_bytes))
        self._get_tile = cache(partial(_read_tile, path, page, strict))
        # Concurrent threads request the same strips. The lock ensures that each is decoded once.
        self._decode_lock = nullcontext() if self.is_tiled else threading.Lock()

    def read_region(self, x: int, y: int, side: int) -> np.ndarray:
        """Read the square with top left corner (x, y), in this page's pixels.

        Returns:
            uint8 (side, side, 3). Pixels outside the page or in unscanned tiles are white.

        Raises:
            CorruptTileError: a tile that overlaps the square cannot be decoded.
        """
        region = np.full((side, side, 3), 255, np.uint8)
        right = min(x + side, self.width)
        bottom = min(y + side, self.height)
        column_count = math.ceil(self.width / self.tile_width)
        for tile_y in range(max(0, y - y % self.tile_height), bottom, self.tile_height):
            for tile_x in range(max(0, x - x % self.tile_width), right, self.tile_width):
                index = tile_y // self.tile_height * column_count + tile_x // self.tile_width
                with self._decode_lock:
                    tile = self._get_tile(index)
                # The intersection of the tile and the region, in page coordinates.
                x0, x1 = max(x, tile_x), min(right, tile_x + self.tile_width)
                y0, y1 = max(y, tile_y), min(bottom, tile_y + self.tile_height)
                if tile is not None and x0 < x1 and y0 < y1:
                    pixels = tile[y0 - tile_y : y1 - tile_y, x0 - tile_x : x1 - tile_x]
                    region[y0 - y : y1 - y, x0 - x : x1 - x] = pixels
        return region


def _is_raw(page: TiffPage) -> bool:
    """Whether the page is one uncompressed array, so that any rows can be read independently."""
    return page.is_final and not page.is_tiled


def _validate_page(path: str, page: TiffPage, tile_bytes: int) -> None:
    codec_converts_ycbcr = (
        page.compression in (COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC)
        and page.planarconfig != PLANARCONFIG.SEPARATE
    )
    decodes_to_rgb = page.photometric != PHOTOMETRIC.YCBCR or codec_converts_ycbcr
    has_codec = page.compression in tifffile.TIFF.DECOMPRESSORS
    if page.dtype != np.uint8 or not decodes_to_rgb or not has_codec:
        raise InputError(
            f"{path} is not 8-bit RGB, or its compression is not supported. {CONVERSION_HINT}"
        )
    if tile_bytes > 2 * CACHE_BYTES:
        raise InputError(
            f"{path} has tiles or strips of over {2 * CACHE_BYTES // 2**20} MiB when decoded. "
            f"{CONVERSION_HINT}"
        )
    if np.add(page.dataoffsets, page.databytecounts).max() > os.path.getsize(path):
        raise InputError(f"{path} is truncated. Copy it again")


def _read_tile(path: str, page: TiffPage, strict: bool, index: int) -> np.ndarray | None:
    """Return tile `index` as uint8 (h, w, 3), or None if it was not scanned."""
    if _is_raw(page):
        # (planes, depth, h, w, channels per plane)
        array = np.memmap(path, np.uint8, "r", page.dataoffsets[0], page.shaped)
        row_start = index * RAW_STRIP_HEIGHT
        pixels = np.concatenate(list(array[:, 0, row_start : row_start + RAW_STRIP_HEIGHT]), 2)
    elif page.databytecounts[index]:
        # With a separate plane per channel, a tile has one segment in each plane.
        segment_count = len(page.dataoffsets)
        segment_indices = range(index, segment_count, segment_count // page.shaped[0])
        planes = [_decode_segment(path, page, i, strict) for i in segment_indices]
        pixels = np.concatenate(planes, 2) if len(planes) > 1 else planes[0]
    else:
        return None

    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
        return composite_on_white(pixels, premultiplied=True)
    if page.extrasamples == (EXTRASAMPLE.UNASSALPHA,):
        return composite_on_white(pixels)
    return pixels[..., :3]


def _decode_segment(path: str, page: TiffPage, index: int, strict: bool) -> np.ndarray:
    """Decode one compressed tile or strip to (h, w, channels), or raise `CorruptTileError`."""
    with open(path, "rb", buffering=0) as file:
        file.seek(page.dataoffsets[index])
        encoded = file.read(page.databytecounts[index])
    if page.compression == COMPRESSION.JPEG and _is_corrupt_jpeg(encoded, strict):
        raise CorruptTileError
    try:
        segment, _, _ = page.decode(encoded, index, jpegtables=page.jpegtables)
    except (ValueError, RuntimeError):  # raised by tifffile and by imagecodecs
        raise CorruptTileError from None
    return cast(np.ndarray, segment)[0]  # drop the depth axis


def _is_corrupt_jpeg(encoded: bytes, strict: bool) -> bool:
    """Detect corruption that the codec ignores: a missing end marker, or a marker in the scan."""
    scan_start = encoded.rfind(JPEG_START_OF_SCAN) + len(JPEG_START_OF_SCAN)
    next_marker = JPEG_MARKER_PATTERN.search(encoded, scan_start)
    if next_marker is None or next_marker[0] != JPEG_END_OF_IMAGE:
        return True
    return strict and bytes(64) in encoded


def composite_on_white(rgba: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """Composite uint8 `rgba` (h, w, 4) over white, giving uint8 (h, w, 3).

    `premultiplied` states that the colour channels are already multiplied by alpha.
    """
    rgb, alpha = rgba[..., :3], rgba[..., 3:]
    if alpha.min() == 255:
        # Several times faster than rgb.copy().
        return np.stack([rgba[..., channel] for channel in range(3)], 2)
    if premultiplied:
        rgb = np.minimum(rgb, alpha)
    else:
        rgb = (rgb.astype(np.uint16) * alpha + 254) // 255  # rounds up
    return rgb.astype(np.uint8) + (255 - alpha)
