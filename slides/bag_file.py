"""One slide's features as a safetensors file, which is never in memory whole."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import safe_open
from torch import Tensor

HEADER_BYTES = 1024  # reserved at the start of the file; the features follow
LENGTH_BYTES = 8  # of the header's length, which precedes it
READ_CHUNK_ROWS = 4096


class BagInfo(NamedTuple):
    coords: np.ndarray  # (n, 2): each patch's top left corner. Lengths are in level-0 pixels
    side: int  # of a patch
    width: int  # of the area that the slide's thumbnail covers
    corrupt_patch_count: int


def finish_bag_file(
    file: BinaryIO, coords: np.ndarray, d: int, metadata: dict[str, object]
) -> None:
    """Append `coords` to the fp32 features (n, d) in `file`, and write its header.

    The safetensors library can only save tensors that are in memory.
    """
    n = len(coords)
    features_end = 4 * n * d
    coords_end = features_end + 4 * n * 2
    file.write(coords.astype("<i4").tobytes())
    header = {
        "features": {"dtype": "F32", "shape": [n, d], "data_offsets": [0, features_end]},
        "coords": {"dtype": "I32", "shape": [n, 2], "data_offsets": [features_end, coords_end]},
        "__metadata__": {key: str(value) for key, value in metadata.items()},
    }
    json_length = HEADER_BYTES - LENGTH_BYTES
    file.seek(0)
    file.write(struct.pack("<Q", json_length) + json.dumps(header).encode().ljust(json_length))


def read_bag_info(path: Path) -> BagInfo:
    with safe_open(path, "np") as file:
        metadata = file.metadata()
        coords = file.get_tensor("coords")
    return BagInfo(coords, int(metadata["side"]), int(metadata["width"]), int(metadata["damaged"]))


def iterate_feature_chunks(path: Path, row_count: int) -> Iterator[Tensor]:
    for start in range(0, row_count, READ_CHUNK_ROWS):
        end = min(row_count, start + READ_CHUNK_ROWS)
        with safe_open(path, "pt") as file:  # reopened, so that the mapped pages are released
            yield file.get_slice("features")[start:end]
