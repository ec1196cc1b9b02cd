"""Runs a study: validates its data, runs the jobs that have no record, and writes the summaries."""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import data
from data import Hospitals, InputError
from encoders import embedding_source
from encoders.embedding_source import ValidatedFiles
from inputs import discovery, leakage
from paper import figures, pathorob, planning, protocols, tables
from paper.patch_study import PatchStudy, run_patch_job
from paper.protocols import Job
from paper.slide_study import SlideStudy, extract_frozen_features, run_slide_job
from runtime import distributed
from runtime.config import (
    DG_DEFAULTS,
    STUDY_DEFAULTS,
    Settings,
    apply_robust_da_defaults,
    get_robust_dg_lam,
)
from runtime.device import select_precision
from runtime.distributed import print_on_rank_zero
from slides.dataset import SlideDataset, validate_slides
from storage import run_config
from storage.files import JsonObject
from storage.fingerprint import compute_fingerprint
from storage.output_directory import OutputDirectory, lock_output_directory, open_output_directory
from training.patch_run import validate_limits

PAPER_MODELS = ("uni", "conch-v1.5")


def run_studies(args: argparse.Namespace) -> None:
    """Run reproduce.py: one study of --data, or one for each of the paper's encoders and tasks."""
    settings = STUDY_DEFAULTS.apply_args(args)
    select_precision(settings)  # rejects a bad --device before PathoROB is downloaded
    directory = args.out or Path("runs/study")
    if args.data:
        run_study(args, settings, args.data, directory)
    else:
        run_pathorob_studies(args, settings, directory)


def run_pathorob_studies(args: argparse.Namespace, settings: Settings, directory: Path) -> None:
    if args.hospitals and len(args.tasks) > 1:
        raise InputError("with --pathorob, --hospitals needs one task in --tasks")
    if "weights" in args and "model" not in args:
        raise InputError("with --pathorob, --weights needs --model")
    settings = embedding_source.set_patch_microns(settings, pathorob.PATCH_MICRONS)
    models = [settings.model] if "model" in args else PAPER_MODELS
    is_rank_zero = distributed.get_rank() == 0
    with lock_output_directory(directory, "study") as output:
        output.check_no_untracked_files("pooled.csv")
        if is_rank_zero:
            parquet_files = pathorob.find_parquet_files(args.pathorob)
            for task in args.tasks:
                with lock_output_directory(directory / "pathorob" / task, "patches") as patches:
                    pathorob.unpack_task(parquet_files, task, patches)
        distributed.wait_for_processes()

        study_directories = []
        for model in models:
            for task in args.tasks:
                study_directories.append(directory / f"{Path(model).name}_{task}")
                table = directory / "pathorob" / task / pathorob.TABLE_FILENAME
                run_study(args, replace(settings, model=model), table, study_directories[-1], task)
        if is_rank_zero and not args.dry_run:
            tables.write_pooled_table(output, study_directories)


def run_study(
    args: argparse.Namespace,
    settings: Settings,
    location: Path,
    directory: Path,
    task: str | None = None,
) -> None:
    """One study of the patches at `location`. `task` is PathoROB's, if they are from there."""
    with open_study_directory(directory, args.dry_run) as output:
        hospitals, kind = find_patches(location, args.hospitals, task, directory)
        listed_slides = find_slides(args.slides, hospitals, kind, task) if args.slides else None
        embedding_source.validate_settings(settings, kind)
        classes = data.find_classes(hospitals)
        validate_limits(hospitals, kind, len(classes))
        files = embedding_source.validate_files(keep_labelled(hospitals), kind)
        warnings = validate_hospitals(files.hospitals, kind)
        slides = None
        if listed_slides:
            slide_hospitals, slide_kind = listed_slides
            slide_classes = data.find_classes(slide_hospitals)
            slides = validate_slides(keep_labelled(slide_hospitals), slide_kind)
            warnings += validate_hospitals(slides.hospitals, slide_kind)

        patch_study = create_patch_study(args, settings, files, kind, classes, output)
        slide_study = SlideStudy(patch_study, slides, slide_classes) if slides else None
        jobs = planning.plan_jobs(args, patch_study, slide_study)
        config = build_study_config(patch_study, files.hospitals, slides, task, warnings)
        pending_jobs = []
        if distributed.get_rank() == 0:
            pending_jobs = planning.start_or_resume_study(output, config, jobs, args)
        pending_jobs = distributed.broadcast_value(pending_jobs)
        print_on_rank_zero(
            f"{directory}: {len(jobs)} runs, {len(jobs) - len(pending_jobs)} stored, "
            f"{len(pending_jobs)} to make; {patch_study.encoder}"
        )
        if args.dry_run:
            return

        output.load_manifest()  # rank 0 may have changed it
        run_pending_jobs(pending_jobs, patch_study, slide_study)
        if distributed.get_rank() == 0:
            print(tables.write_tables(output))
            figures.draw_study_figures(output)
            print(f"Tables and figures are in {directory}")
            failed = embedding_source.get_failed_files(files) | (slides.failed if slides else {})
            if failed:
                raise InputError(f"the study excluded these files: {', '.join(failed)}")


def open_study_directory(
    directory: Path, is_dry_run: bool
) -> AbstractContextManager[OutputDirectory]:
    if is_dry_run:
        return nullcontext(open_output_directory(directory, "study"))
    return lock_output_directory(directory, "study")


def find_patches(
    location: Path, names: list[str] | None, task: str | None, output_directory: Path
) -> tuple[Hospitals, str]:
    if task and not names:
        names = pathorob.choose_hospitals(data.read_dataset(location), task)
    hospitals, kind = discovery.find_hospitals(
        location, names, ("patches", "features"), output_directory=output_directory
    )
    if len(hospitals) < 2:
        raise InputError(f"a study needs at least two hospitals; found {', '.join(hospitals)}")
    return hospitals, kind


def find_slides(
    location: Path, patch_hospitals: Hospitals, patch_kind: str, task: str | None
) -> tuple[Hospitals, str]:
    """The slides of the hospitals that have patches, under the same names, and their kind."""
    if task and location.is_dir():
        listed = pathorob.find_source_slides(patch_hospitals, location)
        kind = "slides"
    else:
        listed, kind = discovery.find_hospitals(location, None, ("slides", "features"))
    if patch_kind == "features" and kind == "slides":
        raise InputError("--slides lists slides, so --data must list images and not feature files")
    listed = {data.normalise_name(name): samples for name, samples in listed.items()}
    hospitals = {}
    for name in patch_hospitals:
        samples = listed.get(data.normalise_name(name))
        if samples:
            hospitals[name] = [sample._replace(hospital=name) for sample in samples]
    if len(hospitals) < 2:
        raise InputError(
            f"{location} has slides from fewer than two of the hospitals "
            f"{', '.join(patch_hospitals)}"
        )
    return hospitals, kind


def keep_labelled(hospitals: Hospitals) -> Hospitals:
    return {name: [s for s in samples if s.label] for name, samples in hospitals.items()}


def validate_hospitals(hospitals: Hospitals, kind: str) -> list[str]:
    """Each hospital is a target of all others. Returns warnings about their overlap.

    Raises InputError for a shared patient, or for a class that is too rare.
    """
    warnings = []
    for name, samples in hospitals.items():
        print_on_rank_zero(f"{name}: {discovery.describe_samples(samples, kind)}")
        others = data.flatten_samples(hospitals, [other for other in hospitals if other != name])
        record = leakage.build_training_record(others, kind)
        overlap = leakage.describe_overlap(leakage.compare_target(record, samples, kind))
        if overlap:
            warnings.append(f"{name}: n = {len(samples)}{overlap}.")
        data.reject_rare_classes(samples, name)
    return warnings


def create_patch_study(
    args: argparse.Namespace,
    settings: Settings,
    files: ValidatedFiles,
    kind: str,
    classes: list[str],
    output: OutputDirectory,
) -> PatchStudy:
    """Load the encoder, and draw each hospital's balanced set."""
    microns = discovery.get_patch_microns(files.hospitals)
    if kind == "features":
        settings = replace(settings, adapter="head")
    elif microns:
        settings = embedding_source.set_patch_microns(settings, microns)
    stored_precision = run_config.get_stored_precision(output, args.overwrite)
    encoder = embedding_source.load_embedding_source(
        files, settings, stored_precision, prefer_fp32_on_cpu=True
    )
    dg_defaults = DG_DEFAULTS.apply_args(args)
    pools = {
        name: encoder.list_rows(samples, equal_counts=False)
        for name, samples in files.hospitals.items()
    }
    robust_settings = apply_robust_da_defaults(settings, args)
    settings = replace(settings, steps=robust_settings.steps)  # only that recipe uses it
    return PatchStudy(
        output=output,
        encoder=encoder,
        classes=classes,
        settings=settings,
        dg_settings=replace(settings, batch_size=dg_defaults.batch_size, steps=dg_defaults.steps),
        robust_lr_lora=robust_settings.lr_lora,
        robust_dg_lam=get_robust_dg_lam(args),
        pools=pools,
        balanced_sets={name: protocols.draw_samples(pools[name], args.patches) for name in pools},
        set_size=args.patches,
        neighbour_count=args.neighbours,
    )


def build_study_config(
    study: PatchStudy,
    hospitals: Hospitals,
    slides: SlideDataset | None,
    task: str | None,
    warnings: list[str],
) -> run_config.StudyConfig:
    config = run_config.StudyConfig(
        task=task,
        classes=study.classes,
        patches=study.set_size,
        hospitals={name: len(rows) for name, rows in study.balanced_sets.items()},
        data=compute_fingerprint(hospitals, ordered=True),
        slides=compute_fingerprint(slides.hospitals, ordered=True) if slides else None,
        neighbours=study.neighbour_count,
        dg_batch=study.dg_settings.batch_size,
        dg_steps=study.dg_settings.steps,
        dg_lam=study.robust_dg_lam,
        robust_lr_lora=study.robust_lr_lora,
        warnings=warnings,
        revision=run_config.ROBUST_REVISION,
        settings=study.settings,
        encoder=None,
    )
    return embedding_source.record_embedding_source(config, study.encoder)


def run_pending_jobs(jobs: list[Job], patches: PatchStudy, slides: SlideStudy | None) -> None:
    """The patch-level jobs come first, since the slide-level ones use their adapters."""
    patch_jobs = [job for job in jobs if not job.protocol.startswith("slide")]
    slide_jobs = [job for job in jobs if job.protocol.startswith("slide")]
    run_jobs(patch_jobs, partial(run_patch_job, patches), patches.output)
    if slides and slide_jobs:
        extract_frozen_features(slides)
        run_jobs(slide_jobs, partial(run_slide_job, slides), patches.output)


def run_jobs(
    jobs: list[Job], run_job: Callable[[Job], JsonObject], output: OutputDirectory
) -> None:
    """Write each job's record. Under torchrun, every process must call this."""
    # Similar jobs are adjacent, so that the shards take equally long.
    shard = distributed.shard_tasks(sorted(jobs, key=lambda j: (j.seed, j.protocol, j.method)))
    for number, job in enumerate(shard, 1):
        record = job._asdict() | run_job(job)
        output.write_json(f"records/{job.name}.json", record)
        scores = ", ".join(
            f"{name} {100 * metrics['balanced_accuracy']:.1f}"
            for name, metrics in record["targets"].items()
        )
        title = f"{job.protocol} {job.method}, {'+'.join(job.sources)}"
        print(f"[{number}/{len(shard)}] {title} to {scores}", flush=True)
    distributed.wait_for_processes()
