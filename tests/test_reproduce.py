"""reproduce.py, tables.py and figures.py."""

import io
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    make_patch_image,
    read_directory,
    read_json,
    read_table,
    run_expecting_error,
    run_script,
    run_with_torchrun,
    write_table,
)
from slide_helpers import make_tissue_image, write_bags

from bench.synthetic import write_slide
from data import Sample
from paper import pathorob, protocols, tables
from paper.records import read_rows
from runtime.study_options import METHODS, PROTOCOLS, TASKS
from storage.filenames import RECORD_PATTERN
from storage.run_config import parse_config

SMALL_STUDY_FLAGS = "--patches 24 --dg-sources 2 --neighbours 5"
DEFAULT_PROTOCOLS = [name for name in PROTOCOLS if name != "shift"]


@pytest.fixture(scope="module")
def study_command(patches, fast_training_args, tmp_path_factory):
    """reproduce.py on the patches of A, B and C and on slides of A and B, without --out."""
    root = tmp_path_factory.mktemp("slides")
    rows = []
    for index in range(12):
        write_slide(root / f"{index}.svs", make_tissue_image(seed=index), (512, 512), 0.5)
        rows.append([f"{index}.svs", "AB"[index // 6], ("normal", "tumour")[index % 2]])
    inputs = "--data", patches / "patches.csv", "--slides", write_table(root / "slides.csv", rows)
    return "reproduce.py", *inputs, *fast_training_args, SMALL_STUDY_FLAGS


@pytest.fixture(scope="module")
def study(study_command, tmp_path_factory):
    """The directory of a finished study."""
    directory = tmp_path_factory.mktemp("study")
    stdout = run_script(*study_command, "--out", directory)
    assert f"{len(read_records(directory))} runs, 0 stored" in stdout
    return directory


@pytest.fixture
def study_copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study")


def read_records(directory):
    return {path.name: read_json(path) for path in directory.glob(RECORD_PATTERN)}


def write_pathorob_files(directory):
    """Simulate PathoROB's kidney patches, from centres of which one has two names."""
    class_names = [*TASKS["kidney"].classes, "Kidney_Chromophobe"]
    counts_per_class = {
        "UNC": 3,
        "University of North Carolina": 3,
        "MSKCC": 5,
        "Third": 4,
        "Fourth": 2,
        "One class": 9,
    }
    rng = np.random.default_rng(0)
    rows = []
    for centre_index, (centre, count) in enumerate(counts_per_class.items()):
        class_count = 1 if centre == "One class" else 3
        for label in range(class_count):
            for index in range(count):
                buffer = io.BytesIO()
                make_patch_image(rng, label).save(buffer, "PNG" if index % 2 else "JPEG")
                row = {
                    "image": {"bytes": buffer.getvalue(), "path": None},
                    "patch_id": "0",
                    "slide_id": f"TCGA-0{centre_index}-00{label}{index}-01Z-00-DX1",
                    "biological_class": class_names[label],
                    "medical_center": centre,
                }
                rows.append(row)
    directory.mkdir()
    for shard in range(2):
        pq.write_table(pa.Table.from_pylist(rows[shard::2]), directory / f"train-{shard}.parquet")


# ---- Protocols -----------------------------------------------------------------------------------


@pytest.mark.parametrize("seed", range(5))
def test_split_into_folds_with_patient_ids_never_splits_a_patient(seed):
    samples = []
    for index, patient in enumerate(np.random.default_rng(seed).integers(0, 14, 200)):
        label = "ab"[patient % 2]
        path = str(index)
        samples.append(Sample(path, path, "A", label, f"slide{index % 40}", f"p{patient}"))
    folds = protocols.split_into_folds(samples, 5, seed)
    assert sorted(sample for _, test in folds for sample in test) == sorted(samples)
    for train, test in folds:
        train_patients = {sample.patient for sample in train}
        assert train_patients.isdisjoint(sample.patient for sample in test)


def test_shift_protocol_with_three_classes_has_absent_and_single_class_targets():
    pool = [Sample(str(index), str(index), "A", "abc"[index % 3]) for index in range(900)]
    all_jobs = protocols.list_jobs("shift", ["robust"], "AB", 3, [0], 4)
    jobs = [job for job in all_jobs if job.pair == "A:B"]
    assert len(jobs) == 15
    class_counts = []
    for ratio in [job.ratio for job in jobs if job.rare == 0]:
        samples = protocols.draw_samples(pool, 300, 0, "a", ratio)
        counter = Counter(sample.label for sample in samples)
        class_counts.append([counter[label] for label in "abc"])
    assert class_counts[2:] == [[3, 148, 148], [0, 150, 150], [300, 0, 0]]


def test_methods_flag_for_da_protocol_offers_its_methods_and_frozen():
    assert METHODS == ("frozen", *PROTOCOLS["da"].methods)


# ---- A whole study -------------------------------------------------------------------------------


@pytest.mark.slow
def test_reproduce_by_default_writes_every_paper_protocol_table_and_figure(study):
    expected_jobs = set()
    for name in DEFAULT_PROTOCOLS:
        expected_jobs |= {(name, m) for m in PROTOCOLS[name].methods if "robust" not in m}
    records = read_records(study).values()
    assert {(record["protocol"], record["method"]) for record in records} == expected_jobs
    assert {path.stem for path in study.glob("tables/*.csv")} > {*DEFAULT_PROTOCOLS, "robustness"}
    assert {path.stem for path in study.glob("figures/*.png")} == {
        "da_curves",
        "dg_curves",
        "da_lmmd_gains",
        "slide_lmmd_gains",
        "lmmd_robustness",
        "lmmd_tsne",
    }


@pytest.mark.slow
def test_tables_with_only_records_and_config_rebuilds_same_scores(study, tmp_path):
    shutil.copytree(study / "records", tmp_path / "records")
    shutil.copy(study / "config.json", tmp_path)
    run_script("tables.py", tmp_path)
    assert (tmp_path / "tables.md").read_text() == (study / "tables.md").read_text()

    scores = []
    for record in read_records(study).values():
        if record["protocol"] == "da" and record["method"] == "lmmd":
            scores += record["targets"].values()
    adapted = 100 * np.array([score["balanced_accuracy"] for score in scores])
    frozen = 100 * np.array([score["frozen"]["balanced_accuracy"] for score in scores])
    gain = adapted.mean() - frozen.mean()
    rows = {row["Method"]: row for row in read_table(tmp_path / "tables/da.csv")}
    assert rows["lmmd"]["Balanced accuracy"] == f"{adapted.mean():.1f} ({gain:+.1f})"
    assert rows["lmmd"]["Pairs improved"] == f"{(adapted > frozen + 1e-9).sum()} of 6"


@pytest.mark.slow
def test_tables_without_epochs_flag_state_both_robust_step_counts(patches, encoder, tmp_path):
    command = "reproduce.py --protocols in-domain --methods frozen --seeds 0 --patches 24"
    inputs = "--data", patches / "patches.csv", "--model", encoder
    stdout = run_script(command, *inputs, "--out", tmp_path)
    assert "50 epochs, or for robust 40 steps (100 without a target)" in stdout


@pytest.mark.slow
def test_figures_with_patch_run_writes_curves_roc_tsne_and_robustness(
    trained_run_directory, tmp_path
):
    directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    run_script("figures.py --device cpu", directory)
    stems = {path.stem for path in directory.glob("figures/*.png")}
    assert stems == {"curves", "roc", "tsne", "robustness"}


# ---- Resuming and overwriting --------------------------------------------------------------------


@pytest.mark.slow
def test_reproduce_under_torchrun_restores_missing_records(study_command, study, study_copy):
    deleted_paths = sorted(study_copy.glob("records/*.json"))[::9]
    for path in [*deleted_paths, study_copy / "tables.md"]:
        path.unlink()
    stdout = run_with_torchrun(*study_command, "--out", study_copy)
    assert f", {len(deleted_paths)} to make" in stdout
    assert read_records(study_copy).keys() == read_records(study).keys()
    assert (study_copy / "tables.md").read_text() == (study / "tables.md").read_text()
    assert "differs in epochs" in run_expecting_error(
        *study_command, "--epochs 3 --out", study_copy
    )


@pytest.mark.slow
def test_reproduce_with_dry_run_changes_nothing(study_command, study, study_copy, tmp_path):
    command = *study_command, "--dry-run"
    assert ", 0 to make" in run_script(*command, "--out", study_copy)
    assert ", 0 stored" in run_script(*command, "--epochs 3 --overwrite --out", study_copy)
    assert read_directory(study_copy) == read_directory(study)
    run_script(*command, "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_reproduce_with_overwrite_deletes_only_stale_tracked_files(
    study_command, study, study_copy
):
    command = *study_command, "--protocols in-domain --overwrite --out", study_copy
    run_script(*command)
    assert read_records(study_copy) == read_records(study)

    subdirectories = ("records", "slides", "embeddings", "adapters", "figures")
    untracked_names = {f"{name}/untracked.json" for name in subdirectories}
    for name in untracked_names:
        (study_copy / name).parent.mkdir(exist_ok=True)
        (study_copy / name).write_text("user data")
    run_script(*command, "--epochs 3")
    assert {record["protocol"] for record in read_records(study_copy).values()} == {"in-domain"}
    expected_prefixes = ("records/in-domain", "tables/in-domain", "features/")
    names = {name for name in read_directory(study_copy) if not name.startswith(expected_prefixes)}
    assert names == {*untracked_names, "config.json", "tables.md", ".pfm-lmmd-study"}


@pytest.mark.slow
def test_reproduce_with_moved_data_resumes_and_with_changed_data_does_not(
    patches, fast_training_args, tmp_path
):
    flags = f"{SMALL_STUDY_FLAGS} --protocols da --methods source-only --pairs A:B"
    command = "reproduce.py", flags, *fast_training_args, "--out", tmp_path / "study", "--data"
    root = shutil.copytree(patches, tmp_path / "data")
    run_script(*command, root)
    root = root.rename(tmp_path / "moved")
    assert ", 1 stored" in run_script(*command, root)

    (root / "B/normal").rename(root / "B/temporary")  # swap two classes
    (root / "B/tumour").rename(root / "B/normal")
    (root / "B/temporary").rename(root / "B/tumour")
    assert "differs in data" in run_expecting_error(*command, root)

    shutil.copy(root / "A/stroma/0.png", root / "B/stroma/copy.png")
    stdout = run_script(*command, root, "--overwrite")
    assert ", 0 stored" in stdout
    assert "B: 25 patches (8 normal, 9 stroma, 8 tumour)\nB: n = 25; 1 are copies" in stdout

    for path in sorted(root.glob("A/stroma/*"))[1:]:
        path.unlink()
    assert "'stroma' is too small to use at A" in run_expecting_error(*command, root, "--overwrite")


# ---- Other inputs --------------------------------------------------------------------------------


@pytest.mark.slow
def test_reproduce_with_feature_files_writes_shift_and_slide_tables(tmp_path):
    table = write_bags(tmp_path)
    flags = "--device cpu --recipe robust --seeds 0 1 --epochs 1 --patches 40"
    command = "reproduce.py", flags, "--data", table, "--out", tmp_path / "study"
    run_script(*command, "--protocols da shift")
    run_script(*command, "--protocols slide --pairs A:B --slides", table)

    directory = tmp_path / "study/tables"
    methods = ["frozen", "lmmd", "robust"]
    assert [row["Method"] for row in read_table(directory / "slide.csv")] == methods
    proportion_rows = read_table(directory / "shares.csv")
    assert list(proportion_rows[0]) == ["Target", *methods]
    assert len(proportion_rows) == 10
    targets = [row["Target"] for row in read_table(directory / "harm.csv")]
    assert targets[:5] == ["50/50", "70/30", "90/10", "98/2", "one class"]
    assert {row["Seeds"] for row in read_table(directory / "da.csv")} == {"2"}


@pytest.mark.slow
def test_reproduce_with_pathorob_files_selects_centres_and_pools_results(
    fast_training_args, tmp_path
):
    write_pathorob_files(tmp_path / "data")
    flags = "--tasks kidney --protocols da --methods source-only --out", tmp_path / "out"
    command = "reproduce.py --pathorob", tmp_path, *fast_training_args, *flags
    run_script(*command)
    (directory,) = tmp_path.glob("out/*_kidney")
    config = read_json(directory / "config.json")
    assert config["hospitals"] == {"MSKCC": 10, "Third": 8, "UNC": 12}
    assert config["classes"] == list(TASKS["kidney"].classes)
    assert config["encoder"]["spec"]["microns"] == pathorob.PATCH_MICRONS
    assert read_table(tmp_path / "out/pooled.csv")[0]["Pairs improved"].endswith("of 6")
    assert ": 2 runs" in run_script(*command, "--hospitals Fourth UNC --dry-run")

    # A published score is shown only for the paper's own encoders.
    assert "93.28" not in (directory / "tables.md").read_text()
    config["settings"]["model"] = "uni"
    _, table = tables.build_tables(read_rows(directory), parse_config(config))["da"]
    assert table[1][-1] == "93.28"
