"""The hash by which a stored run or study recognises its data."""

import hashlib
import json
import os
from collections.abc import Collection

from data import Hospitals, normalise_name


def compute_fingerprint(hospitals: Hospitals, ordered: bool = False) -> str:
    """It changes with any content, file name, label or id, and not when a hospital's files move.

    If `ordered` is set, it also changes with the order of the samples.
    """
    rows = []
    for name, samples in hospitals.items():
        root = os.path.dirname(os.path.commonprefix([sample.file for sample in samples]))
        hospital_rows = []
        for sample in samples:
            relative_path = sample.file[len(root) :]
            label = normalise_name(sample.label)
            hospital_rows.append(
                (name, relative_path, sample.digest, label, sample.slide, sample.patient)
            )
        rows += hospital_rows if ordered else sorted(hospital_rows)
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def fingerprint_intact_files(
    hospitals: Hospitals, failed_paths: Collection[str], corrupt_files: Collection[str]
) -> str:
    """The fingerprint without the files that a user may repair, before running a command again."""
    intact = {
        name: [s for s in samples if s.path not in failed_paths and s.file not in corrupt_files]
        for name, samples in hospitals.items()
    }
    return compute_fingerprint(intact)
