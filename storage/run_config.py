"""The content of config.json, for a run and for a study. Field names are its keys."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from data import InputError
from runtime.config import Settings
from storage import filenames, migration
from storage.files import JsonObject, read_json
from storage.output_directory import OVERWRITE_HINT, OutputDirectory

FORMAT = 2
# Raise these when the behaviour changes, so that old and new results are never mixed.
ROBUST_REVISION = 3  # of the robust recipe
FEATURE_VERSION = 2  # of the tissue mask, the patch grid and the slide reader


@dataclass(frozen=True)
class EncoderInfo:
    sha256: str  # of the base weights
    spec: JsonObject  # the fields of vit.Spec


@dataclass(frozen=True)
class FeatureInfo:
    d: int
    # What the files state, if they do
    encoder: str = ""
    slide_encoder: str = ""  # the model that pooled a slide's patches into one row
    microns: float | None = None  # a patch's side
    mpp: float | None = None  # microns per pixel of the encoder's input
    pixels: float | None = None  # a patch's side
    adapter: str = ""  # a hash of the head that embed.py applied; empty for frozen features


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    format: int = FORMAT
    kind: str  # da, dg or slide
    sources: list[str]
    targets: list[str]
    classes: list[str]
    simulated: bool
    location: str | None = None  # --data
    folders: list[str] = field(default_factory=list)  # without --data, each hospital's directory
    unlabelled: bool = False
    data: str | None = None  # a fingerprint of the samples
    settings: Settings
    encoder: EncoderInfo | None  # None for feature files
    features: FeatureInfo | None = None  # None for images
    revision: int | None = None  # ROBUST_REVISION, if that recipe trained it
    patch_microns: float | None = None  # the side of the sources' patches, if it is known
    target_labels: str | None = None  # a fingerprint of --target-labels
    # Only for slide runs
    run: "RunConfig | None" = None  # the config of --run
    adapted: str | None = None  # a hash of that run's adapter
    feature_version: int = FEATURE_VERSION


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    format: int = FORMAT
    kind: str = "study"
    task: str | None
    classes: list[str]
    patches: int
    hospitals: dict[str, int]  # the size of each balanced set
    data: str | None = None
    slides: str | None = None  # a fingerprint of --slides
    neighbours: int | None = None
    dg_batch: int | None = None
    dg_steps: int | None = None
    dg_lam: float | None = None  # of the robust recipe
    robust_lr_lora: float | None = None  # in its adaptation
    warnings: list[str] = field(default_factory=list)
    revision: int | None = None
    settings: Settings
    encoder: EncoderInfo | None
    features: FeatureInfo | None = None


Config = RunConfig | StudyConfig


def read_config(directory: Path) -> Config:
    """Raises InputError if `directory` is no run or study, or is from a newer release."""
    path = directory / filenames.CONFIG
    stored = read_json(path) if path.is_file() else None
    if not isinstance(stored, dict) or not migration.REQUIRED_CONFIG_KEYS <= stored.keys():
        raise InputError(f"{directory} is not a run: it has no {path.name} from a training script")
    if stored["format"] not in range(1, FORMAT + 1):
        raise InputError(
            f"{directory} has format {stored['format']}, from a newer release. Please upgrade"
        )
    return parse_config(stored)


def read_tracked_config(output: OutputDirectory) -> Config | None:
    """The config that an earlier command wrote in `output`, if there is one."""
    return read_config(output.path) if output.is_tracked(filenames.CONFIG) else None


def parse_config(stored: JsonObject) -> Config:
    values = migration.upgrade_config(stored)
    values["settings"] = Settings().apply_values(values["settings"])
    if values["encoder"]:
        values["encoder"] = EncoderInfo(**values["encoder"])
    if values.get("features"):
        values["features"] = FeatureInfo(**values["features"])
    if values.get("run"):
        values["run"] = parse_config(values["run"])
    config_type = StudyConfig if values["kind"] == "study" else RunConfig
    names = [config_field.name for config_field in fields(config_type)]
    return config_type(**{name: values[name] for name in names if name in values})


def write_config(output: OutputDirectory, config: Config) -> None:
    output.write_json(filenames.CONFIG, asdict(config))


def get_stored_precision(output: OutputDirectory, overwrite: bool) -> str | None:
    """The precision of the run or study that a command will resume, if there is one."""
    stored = None if overwrite else read_tracked_config(output)
    return stored.settings.precision if stored else None


# ---- Comparing a command with what is stored -----------------------------------------------------

RELOCATABLE_KEYS = ("location", "folders", "unlabelled", "run")
# The base weights are identified by their hash, and the other settings affect only rounding.
RESUME_IGNORED_SETTINGS = ("model", "weights", "device", "cache_gb", "activation_gb", "compile")
# These are compared only if both configs state them.
OPTIONAL_KEYS = ("slides", "neighbours", "dg_batch", "dg_steps", "dg_lam", "robust_lr_lora")
DESCRIPTIVE_KEYS = ("features", "patch_microns")  # they describe the data, and change no result
REVISION_DIFFERENCE = "the robust recipe (another release's)"


def diff_configs(stored: Config, requested: Config, ignored_keys: Sequence[str] = ()) -> list[str]:
    """The keys and settings in which `requested` would give other results than `stored`.

    The caller compares `revision`, which affects only some results.
    """
    if stored.format != requested.format:
        return ["format (another release made it, and its results can still be read)"]
    ignored = {"settings", "revision", *ignored_keys, *RELOCATABLE_KEYS, *RESUME_IGNORED_SETTINGS}
    ignored.update(DESCRIPTIVE_KEYS, list_unused_settings(stored))
    old = flatten_config(stored)
    new = flatten_config(requested)
    ignored.update(key for key in OPTIONAL_KEYS if None in (old.get(key), new.get(key)))
    return [key for key in new if key not in ignored and old.get(key) != new[key]]


def flatten_config(config: Config) -> JsonObject:
    """The keys and the settings in one object, with tuples as lists."""
    values = json.loads(json.dumps(asdict(config)))
    return values | values["settings"]


def list_unused_settings(config: Config) -> list[str]:
    settings = config.settings
    is_untrained = settings.adapter == "none"
    unused = []
    if config.kind != "study" and (settings.epoch_count or is_untrained):
        unused.append("steps")
    if config.kind == "slide" or is_untrained or settings.lam == 0:
        unused.append("lam_schedule")
    if config.encoder is None:
        unused.append("precision")
    return unused


def describe_differences(keys: Sequence[str], stored: Config) -> str:
    """The end of the error message for a command that differs from `stored` in `keys`."""
    message = f"differs in {', '.join(keys)}. {OVERWRITE_HINT}"
    if "lam_schedule" in keys:
        message += f". To continue it, pass --lam-schedule {stored.settings.lam_schedule}"
    return message
