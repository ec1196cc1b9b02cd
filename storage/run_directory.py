"""Decides whether a training command starts a new run, resumes one, or finds it finished."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from data import Hospitals, InputError
from storage import filenames, run_config
from storage.files import read_json
from storage.fingerprint import fingerprint_intact_files
from storage.output_directory import OutputDirectory
from storage.run_config import RunConfig

MAX_NAME_LENGTH = 50  # of each list of hospitals in a default directory name


def format_directory_name(kind: str, sources: Sequence[str], targets: Sequence[str] = ()) -> str:
    """The default name of an output directory, such as da_A+B_to_T."""

    def join_names(names: Sequence[str]) -> str:
        safe_names = [re.sub(r"[^\w.-]", "_", Path(name).absolute().name) for name in names]
        return "+".join(safe_names)[:MAX_NAME_LENGTH]

    name = f"{kind}_{join_names(sources)}"
    return f"{name}_to_{join_names(targets)}" if targets else name


def create_or_resume_run(
    output: OutputDirectory,
    config: RunConfig,
    overwrite: bool,
    hospitals: Hospitals,
    changed_files: Collection[str] = (),
) -> bool:
    """Prepare `output` for the run that `config` describes, and return whether it has finished.

    `hospitals` holds the valid samples, and `changed_files` those whose change the fingerprint may
    miss. Raises InputError if `output` holds a different run and `overwrite` is not set, or if an
    untracked file is in the way.
    """
    output.check_no_untracked_files(*filenames.RUN_FILES)
    if config.kind == "slide":
        output.check_no_untracked_files(filenames.SLIDE_HASHES)
        output.check_no_untracked_files(*(filenames.FROZEN_PREFIX + n for n in filenames.RUN_FILES))
    stored = run_config.read_tracked_config(output)
    if not isinstance(stored, RunConfig):
        start_new_run(output, config)
        return False
    if stored.format != config.format:  # its evaluations and exports have no manifest to delete by
        raise InputError(
            f"{output.path} holds a run that differs in format. It can be read, "
            "but not resumed or overwritten. Choose another --out"
        )

    has_weights = output.is_tracked(filenames.ADAPTER) or output.is_tracked(filenames.ABMIL)
    is_finished = has_weights and output.is_tracked(filenames.METRICS)
    differences = run_config.diff_configs(stored, config)
    if changed_files and "data" not in differences:
        differences.append("data")
    if not differences and not is_finished and stored.revision != config.revision:
        differences = [run_config.REVISION_DIFFERENCE]

    if differences and not overwrite:
        differs_only_in_data = set(differences) == {"data"}
        may_retry = is_finished and differs_only_in_data
        if not (may_retry and can_retry_failed_files(output, hospitals, changed_files)):
            description = run_config.describe_differences(differences, stored)
            raise InputError(f"{output.path} holds a run that {description}")
    if differences or (is_finished and overwrite):  # an unfinished run resumes even so
        start_new_run(output, config)
        return False
    update_locations(output, stored, config)
    if is_finished:
        output.remove_files(filenames.CHECKPOINTS)  # a kill after metrics.json leaves them
    return is_finished


def start_new_run(output: OutputDirectory, config: RunConfig) -> None:
    output.clear_results()
    run_config.write_config(output, config)


def update_locations(output: OutputDirectory, stored: RunConfig, config: RunConfig) -> None:
    """Record where the data and the base weights now are."""
    settings = replace(
        stored.settings, model=config.settings.model, weights=config.settings.weights
    )
    locations = {key: getattr(config, key) for key in run_config.RELOCATABLE_KEYS}
    updated = replace(stored, settings=settings, **locations)
    if updated != stored:
        run_config.write_config(output, updated)


def can_retry_failed_files(
    output: OutputDirectory, hospitals: Hospitals, changed_files: Collection[str] = ()
) -> bool:
    """Whether the finished output lacks files or patches, and no other file has changed since."""
    metrics = read_json(output.path / filenames.METRICS)
    failed_paths = metrics.get("failed", {})
    corrupt_files = metrics.get("damaged_patches", {})
    if not set(changed_files).issubset(corrupt_files):
        return False
    return metrics.get("used") == fingerprint_intact_files(hospitals, failed_paths, corrupt_files)
