"""Detects any change to a slide's files, without reading them whole in every command.

A file's status changes with every write, even one that restores its size and modification time.
It also changes when the file is copied or gets other permissions. So the content is hashed again
only if the status has changed.
"""

import glob
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from slides.reader import Slide
from storage.files import hash_file

DICOM_HEADER_BYTES = 2**16


class ContentRecord(NamedTuple):
    status: str  # a hash of the files' sizes, times and inodes
    content: str  # a hash of their bytes


def record_content(slide: Slide, earlier: ContentRecord | None = None) -> ContentRecord:
    """The slide's record. If its status is that of `earlier`, its files are not read."""
    status = hash_status(slide)
    if earlier and earlier.status == status:
        return earlier
    return ContentRecord(status, hash_values([hash_file(path) for path in list_slide_files(slide)]))


def has_changed(slide: Slide, records: list[ContentRecord]) -> bool:
    """Whether the slide's content is that of none of `records`."""
    status = hash_status(slide)
    current = record_content(slide, next((r for r in records if r.status == status), None))
    return all(record.content != current.content for record in records)


def hash_status(slide: Slide) -> str:
    stats = [path.stat() for path in list_slide_files(slide)]
    return hash_values([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats])


def list_slide_files(slide: Slide) -> list[Path]:
    """Its own file, and those beside it that hold its pixels in a format of several files."""
    path = Path(slide.path)
    others: list[Path] = []
    if slide.vendor == "mirax":
        others = list(path.with_suffix("").glob("*"))
    elif path.suffix.lower() in (".vms", ".vmu"):
        others = list(path.parent.glob(glob.escape(path.stem) + "*"))
    elif slide.series:
        siblings = path.parent.glob("*" + glob.escape(path.suffix))
        others = [sibling for sibling in siblings if is_in_series(sibling, slide.series)]
    return [path, *sorted(other for other in others if other != path and other.is_file())]


def is_in_series(path: Path, series: str) -> bool:
    with path.open("rb") as file:
        return series.encode() in file.read(DICOM_HEADER_BYTES)


def hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]
