"""Upgrades what earlier releases stored, as it is loaded. No stored file is rewritten.

Format 1 has no manifest, no trained_on.json, no probe and no stated precision, and its slide runs
used the first version of the tissue mask.
"""

import json
from contextlib import suppress
from pathlib import Path

from data import normalise_name
from storage import filenames
from storage.files import JsonObject

REQUIRED_CONFIG_KEYS = {"format", "kind", "classes", "encoder"}


def upgrade_config(stored: JsonObject) -> JsonObject:
    """The content of a config.json, with the keys that its release did not write."""
    settings = {"lam_schedule": "constant"} | stored.get("settings", {})  # the ramp came in 0.5
    upgraded = stored | {"settings": settings}
    if stored["format"] == 1 and stored["kind"] == "slide":
        upgraded["feature_version"] = 1
    return upgraded


def build_training_record(stored: JsonObject) -> dict[str, list[str]]:
    """What trained_on.json would hold, as far as the content of a config.json tells."""
    sources = stored["sources"]
    patch_run_sources = (stored.get("run") or {}).get("sources", [])
    # Without --data, the sources were directories, and their paths identify their files.
    directories = [] if stored.get("location") else stored.get("folders", [])[: len(sources)]
    return {
        "hospitals": [normalise_name(name) for name in sources + patch_run_sources],
        "patients": stored.get("patients", []),
        "folders": directories,
    }


# ---- Directories without a manifest --------------------------------------------------------------
#
# figures.py and tables.py write into an existing run or study, so its files must be recognised by
# name. This also serves a later run that was copied without its hidden manifest.

HASH_PATTERN = "[0-9a-f]" * 8
FROZEN_FILES = (filenames.ABMIL, filenames.PREDICTIONS, filenames.LOG, filenames.CHECKPOINT)
RUN_PATTERNS = [
    *filenames.RUN_FILES,
    filenames.SOURCE_PREDICTIONS,
    filenames.SLIDE_HASHES,
    *(f"frozen/{name}" for name in FROZEN_FILES),
    *(f"figures/{name}.png" for name in ("curves", "tsne", "robustness", "roc")),
    f"pictures/*-{HASH_PATTERN}_tissue.jpg",
    f"pictures/*-{HASH_PATTERN}_attention.jpg",
    "simulated/slides.csv",
    "simulated/h[1-6]/slide_??.tiff",
    "simulated/h[1-6]/*/[0-9][0-9][0-9].jpg",
]
TABLE_NAMES = (
    "in-domain da held-out unbalanced multi-source dg-in-domain dg slide-in-domain slide shift "
    "shares"
).split()
STUDY_PATTERNS = [
    filenames.CONFIG,
    filenames.RECORD_PATTERN,
    "slides/config.json",
    "tables.md",
    "pooled.csv",
    "tables/robustness.csv",
    *(f"tables/{name}.csv" for name in TABLE_NAMES),
    *(f"tables/{name}_pairs.csv" for name in TABLE_NAMES),
    f"adapters/da_*{HASH_PATTERN}.safetensors",
    f"embeddings/da_*{HASH_PATTERN}.safetensors",
    "figures/d[ag]_curves.png",
    *(f"figures/*lmmd_{name}.png" for name in ("gains", "robustness", "tsne")),
    *(f"figures/*robust_{name}.png" for name in ("gains", "robustness", "tsne")),
]


def detect_output_kind(directory: Path) -> str | None:
    """`run` or `study` if the directory has such a config.json, else None."""
    with suppress(OSError, ValueError, TypeError):
        config = dict(json.loads((directory / filenames.CONFIG).read_bytes()))
        if REQUIRED_CONFIG_KEYS <= config.keys():
            return "study" if config["kind"] == "study" else "run"
    return None


def list_output_files(directory: Path, kind: str) -> list[str]:
    """The names of the files that a run or study consists of."""
    patterns = STUDY_PATTERNS if kind == "study" else RUN_PATTERNS
    paths = [path for pattern in patterns for path in directory.glob(pattern) if path.is_file()]
    if (directory / filenames.METRICS).exists():  # a finished run has no checkpoint of its own
        paths = [path for path in paths if path.name != filenames.CHECKPOINT]
    return [path.relative_to(directory).as_posix() for path in paths]
