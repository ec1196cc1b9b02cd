"""Decides which jobs a study needs, and which of its stored results still hold."""

import argparse
import re
from dataclasses import replace

import data
from data import InputError, flatten_samples
from encoders.precomputed_features import PrecomputedFeatures
from paper import protocols
from paper.patch_study import PatchStudy
from paper.protocols import Job
from paper.slide_study import SlideStudy, list_slide_methods
from runtime.distributed import print_on_rank_zero
from runtime.study_options import (
    ADAPTATION_METHODS,
    METHODS,
    PROTOCOLS,
    ROBUST_METHODS,
    STAIN_METHODS,
)
from storage import filenames, run_config
from storage.output_directory import OutputDirectory
from storage.run_config import Config, StudyConfig

SUMMARY_PREFIXES = ("tables", "figures/")  # of the files that are built from all records

# ---- The jobs ------------------------------------------------------------------------------------


def plan_jobs(
    args: argparse.Namespace, patches: PatchStudy, slides: SlideStudy | None
) -> list[Job]:
    """Every job that was requested and that the data allows, with those that they depend on.

    Raises InputError if there is none, or if one of them could not run.
    """
    methods = select_methods(args, patches)
    jobs = []
    for protocol in PROTOCOLS:
        if protocol in args.protocols:
            jobs += plan_protocol(protocol, methods, args, patches, slides)
    if args.pairs:
        jobs = select_pairs(jobs, args.pairs)
    if not jobs:
        raise InputError("there is nothing to run. Check --protocols and --methods")
    validate_jobs(jobs, patches, slides)
    adapter_jobs = [
        job._replace(protocol="da")
        for job in jobs
        if job.protocol == "slide" and job.method in ADAPTATION_METHODS
    ]
    return list(dict.fromkeys(adapter_jobs + jobs))


def select_methods(args: argparse.Namespace, study: PatchStudy) -> set[str]:
    if args.methods:
        methods = set(args.methods)
    else:
        methods = set(METHODS) - set(ROBUST_METHODS)
        if study.settings.recipe == "robust":
            methods.add("robust")
    if isinstance(study.encoder, PrecomputedFeatures):  # no pixels, and every adapter is the head
        methods -= {*STAIN_METHODS, "head"}
    return methods


def plan_protocol(
    protocol: str,
    methods: set[str],
    args: argparse.Namespace,
    patches: PatchStudy,
    slides: SlideStudy | None,
) -> list[Job]:
    """Its jobs. If there are none, it prints why."""

    def skip_protocol(reason: str) -> list[Job]:
        print_on_rank_zero(f"{protocol}: skipped. {reason}")
        return []

    has_groups = all(row.patient or row.slide for row in flatten_samples(patches.pools))
    if PROTOCOLS[protocol].splits_by_group and not has_groups:
        return skip_protocol("It needs a table with a patient or slide column, to split by")
    hospitals = list(patches.balanced_sets)
    if protocol.startswith("slide"):
        if slides is None:
            return skip_protocol("It needs --slides")
        hospitals = list(slides.slides.hospitals)
        methods = methods & list_slide_methods(slides)
    class_count = len(patches.classes)
    jobs = protocols.list_jobs(
        protocol, methods, hospitals, class_count, args.seeds, args.dg_sources
    )
    if not jobs:
        return skip_protocol(
            "Too few hospitals (see --dg-sources), or none of its methods was chosen"
        )
    return jobs


def select_pairs(jobs: list[Job], pairs: list[str]) -> list[Job]:
    requested_pairs = {data.normalise_name(pair) for pair in pairs}
    unknown_pairs = requested_pairs - {data.normalise_name(job.pair) for job in jobs}
    if unknown_pairs:
        raise InputError(
            f"no run has the pair {min(unknown_pairs)}. "
            "Check --protocols, --methods and --pairs (SOURCE:TARGET)"
        )
    return [job for job in jobs if data.normalise_name(job.pair) in requested_pairs]


def validate_jobs(jobs: list[Job], patches: PatchStudy, slides: SlideStudy | None) -> None:
    """Raise InputError now for a batch that is too small, or a split that cannot be made."""
    batch_size = min(patches.settings.batch_size, patches.dg_settings.batch_size)
    split_hospitals = {
        "held-out": patches.pools,
        "in-domain": patches.balanced_sets,
        "dg-in-domain": patches.balanced_sets,
        "slide-in-domain": slides.slides.hospitals if slides else {},
    }
    for job in jobs:
        domain_count = len(job.sources) if job.protocol.startswith("dg") else len(job.sources) + 1
        if batch_size < 2 * domain_count:
            raise InputError(
                "--batch-size is a total over a run's hospitals, and each needs at least 2"
            )
        if job.protocol in split_hospitals:
            protocols.split_into_folds(split_hospitals[job.protocol][job.targets[0]], 2, job.seed)


# ---- The stored results --------------------------------------------------------------------------


def start_or_resume_study(
    output: OutputDirectory, config: StudyConfig, jobs: list[Job], args: argparse.Namespace
) -> list[Job]:
    """Delete stale results, write `config`, and return the jobs that have no record.

    With --dry-run nothing changes. Raises InputError if there are stale results but no --overwrite.
    """
    output.check_no_untracked_files(filenames.CONFIG, "tables.md", filenames.RECORD_PATTERN)
    stored = run_config.read_tracked_config(output)
    stale_files: set[str] = set()
    if stored:
        differences, stale_files = find_stale_files(output, stored, config)
        if differences and not args.overwrite and not args.dry_run:
            description = run_config.describe_differences(differences, stored)
            raise InputError(f"{output.path} holds a study that {description}")
    if isinstance(stored, StudyConfig) and config.slides is None:
        config = replace(config, slides=stored.slides)  # this command omitted --slides

    if not args.dry_run:
        output.remove_files(sorted(stale_files))
        run_config.write_config(output, config)
    elif stale_files:
        print(
            f"{output.path} holds results of other settings or data, which --overwrite would delete"
        )
    paths = output.path.glob(filenames.RECORD_PATTERN)
    recorded_names = {path.stem for path in paths if f"records/{path.name}" not in stale_files}
    return [job for job in jobs if job.name not in recorded_names]


def find_stale_files(
    output: OutputDirectory, stored: Config, config: StudyConfig
) -> tuple[list[str], set[str]]:
    """How `config` differs from `stored`, and the files that therefore no longer hold."""
    names = [name for name in output.hashes if name != filenames.CONFIG]
    summaries = {name for name in names if name.startswith(SUMMARY_PREFIXES)}
    differences = run_config.diff_configs(stored, config, ignored_keys=("recipe", "warnings"))
    if stored.revision != config.revision:
        differences.append(run_config.REVISION_DIFFERENCE)

    # These differences affect only the jobs whose <protocol>_<method> matches.
    job_patterns = {
        "slides": "slide",
        "dg_lam": "dg_robust_",
        "steps": "[a-z-]+_robust",
        "robust_lr_lora": "[a-z-]+_robust",
        "lam_schedule": "[a-z-]+_(lmmd|head)_",
        run_config.REVISION_DIFFERENCE: "[a-z-]+_robust",
    }
    stale_files: set[str] = set()
    effective_differences = []
    for difference in differences:
        affected = names
        if difference in job_patterns:
            affected = [
                name for name in names if re.match(rf"\w+/{job_patterns[difference]}", name)
            ]
        if affected or difference not in job_patterns:
            effective_differences.append(difference)
            stale_files.update(affected, summaries)
    return effective_differences, stale_files
