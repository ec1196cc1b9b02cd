"""Killed processes, a full disk, changed input and a diverging loss."""

import errno
import shutil
import signal
import sys
from unittest import mock

import pytest
from data_helpers import truncate_file
from fault_helpers import assert_run_resumes, run_until_first_checkpoint, start_training
from helpers import have_same_weights, read_json, read_log, run_expecting_error, run_script

from data import InputError
from robust.sampler import DomainBatchSampler
from storage.files import acquire_lock
from storage.output_directory import OutputDirectory

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")


@pytest.fixture(scope="module")
def train_command(patches, fast_training_args):
    """The command that made `trained_run_directory`, without --out."""
    return ("train_da.py --source A --target B --data", patches, *fast_training_args)


@pytest.fixture(scope="module")
def long_train_command(train_command):
    """Has enough epochs for a signal to arrive during training."""
    return (*train_command, "--epochs 25 --recipe robust")


@pytest.fixture(scope="module")
def uninterrupted_run(long_train_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_script(*long_train_command, "--out", directory)
    return directory


# ---- Faults in another process -------------------------------------------------------------------


@pytest.mark.slow
@pytest.mark.parametrize(
    "signal_number, resume_flags", [(signal.SIGINT, ""), (signal.SIGKILL, "--overwrite")]
)
def test_train_da_after_signal_resumes_to_same_weights(
    signal_number, resume_flags, long_train_command, uninterrupted_run, tmp_path
):
    process = start_training(long_train_command, tmp_path)
    process.send_signal(signal_number)
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert process.returncode in (130, -signal.SIGKILL)
    (tmp_path / ".checkpoint.pt.pfm-lmmd.partial").write_bytes(b"truncated")
    assert_run_resumes((*long_train_command, resume_flags), tmp_path, uninterrupted_run)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_train_da_after_full_disk_resumes_to_same_weights(
    long_train_command, uninterrupted_run, tmp_path
):
    process = start_training(long_train_command, tmp_path)
    max_file_bytes = 5000  # less than a checkpoint
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "could not write" in stderr
    assert "Traceback" not in stderr
    assert_run_resumes(long_train_command, tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_train_da_into_locked_directory_is_rejected(
    long_train_command, uninterrupted_run, tmp_path
):
    process = start_training(long_train_command, tmp_path)
    process.send_signal(signal.SIGSTOP)
    try:
        message = run_expecting_error(*long_train_command, "--lam 0 --overwrite --out", tmp_path)
    finally:
        process.send_signal(signal.SIGCONT)
    assert "another command" in message
    assert process.wait() == 0
    assert have_same_weights(tmp_path, uninterrupted_run)


# ---- Running a command again ---------------------------------------------------------------------


def test_train_da_with_corrupt_checkpoint_restarts(trained_run_directory, train_command, tmp_path):
    run_until_first_checkpoint(*train_command, "--out", tmp_path)
    truncate_file(tmp_path / "checkpoint.pt", 3000)
    assert "corrupt, so training starts again" in run_script(*train_command, "--out", tmp_path)
    assert have_same_weights(tmp_path, trained_run_directory)


def test_train_da_with_moved_data_and_weights_resumes_in_stored_precision(
    patches, encoder, tmp_path
):
    data_directory = shutil.copytree(patches, tmp_path / "data")
    weights = shutil.copytree(encoder, tmp_path / "weights")
    run_directory = tmp_path / "run"
    command = ("train_da.py --source A --target B --steps 4 --device cpu --out", run_directory)
    run_until_first_checkpoint(
        *command, "--precision fp32 --data", data_directory, "--model", weights
    )

    moved_data = data_directory.rename(tmp_path / "moved_data")
    moved_weights = weights.rename(tmp_path / "moved_weights")
    stdout = run_script(*command, "--data", moved_data, "--model", moved_weights)
    assert "Resuming" in stdout
    assert "float32" in stdout
    stdout = run_script("eval.py", run_directory, "--device cpu --target C --data", moved_data)
    assert "float32" in stdout


def test_train_da_with_swapped_file_contents_reports_different_data(
    trained_run_directory, patches, fast_training_args, tmp_path
):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    data_directory = shutil.copytree(patches, tmp_path / "data")
    command = ("train_da.py --source A --target B --data", data_directory, *fast_training_args)
    assert "already finished" in run_script(*command, "--out", run_directory)

    shutil.copy(patches / "B/normal/0.png", data_directory / "B/normal/1.png")
    shutil.copy(patches / "B/normal/1.png", data_directory / "B/normal/0.png")
    assert "differs in data" in run_expecting_error(*command, "--out", run_directory)


def test_train_da_with_different_flags_replaces_run_only_with_overwrite(
    trained_run_directory, train_command, tmp_path
):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    command = (*train_command, "--out", run_directory)
    assert "already finished" in run_script(*command)
    assert "differs in lam" in run_expecting_error(*command, "--lam 1")
    assert "differs in sources" in run_expecting_error(*command, "--source C")
    assert have_same_weights(run_directory, trained_run_directory)
    run_script(*command, "--lam 1 --overwrite")
    assert not have_same_weights(run_directory, trained_run_directory)


# ---- Errors and numerical faults -----------------------------------------------------------------


def test_run_command_with_internal_error_propagates_it(train_command, tmp_path, monkeypatch):
    failing_method = mock.Mock(side_effect=ValueError("not caused by the input"))
    monkeypatch.setattr(DomainBatchSampler, "sample_epoch", failing_method)
    with pytest.raises(ValueError, match="not caused by the input"):
        run_script(*train_command, "--out", tmp_path)


def test_figures_without_matplotlib_names_extra_to_install(trained_run_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[paper]"' in run_expecting_error("figures.py", trained_run_directory)


def test_train_da_with_non_finite_loss_stops_without_saving_weights(train_command, tmp_path):
    message = run_expecting_error(*train_command, "--lr 1e12 --lr-lora 1e12 --out", tmp_path)
    assert "the loss is nan in epoch 1" in message
    assert not (tmp_path / "adapter.safetensors").exists()


def test_train_da_in_fp16_matches_fp32(trained_run_directory, train_command, tmp_path):
    run_script(*train_command, "--precision fp16 --out", tmp_path)
    assert read_json(tmp_path / "config.json")["settings"]["precision"] == "fp16"
    fp16_scores = read_json(tmp_path / "metrics.json")["hospitals"]["A"]
    fp32_scores = read_json(trained_run_directory / "metrics.json")["hospitals"]["A"]
    assert fp16_scores["auroc"] == pytest.approx(fp32_scores["auroc"], abs=0.02)
    fp16_losses = read_log(tmp_path)[-1]
    fp32_losses = read_log(trained_run_directory)[-1]
    assert fp16_losses["ce"] == pytest.approx(fp32_losses["ce"], rel=0.02)
    assert fp16_losses["lmmd"] == pytest.approx(fp32_losses["lmmd"], rel=0.05)


# ---- Kills between two files, locks and logs -----------------------------------------------------


@pytest.mark.parametrize("filename, write_count", [("checkpoint.pt", 2), ("metrics.json", 1)])
def test_train_da_after_kill_following_last_write_completes_run(
    filename, write_count, trained_run_directory, train_command, tmp_path
):
    written_names = []
    write_bytes = OutputDirectory.write_bytes

    def write_and_interrupt(output, name, content):
        write_bytes(output, name, content)
        written_names.append(name)
        if written_names.count(filename) == write_count:
            raise KeyboardInterrupt

    with mock.patch.object(OutputDirectory, "write_bytes", write_and_interrupt):
        with pytest.raises(SystemExit):
            run_script(*train_command, "--out", tmp_path)
    run_script(*train_command, "--out", tmp_path)
    assert read_log(tmp_path) == read_log(trained_run_directory)
    assert not (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_acquire_lock_without_flock_still_excludes_second_command(code, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(code, "unsupported")))
    for _ in range(2):
        with acquire_lock(tmp_path / "lock", tmp_path):
            with pytest.raises(InputError, match="another command.*delete"):
                with acquire_lock(tmp_path / "lock", tmp_path):
                    pass
    assert not list(tmp_path.iterdir())


def test_train_da_off_terminal_prints_one_line_for_each_epoch(train_command, tmp_path, capsys):
    stdout = run_script(*train_command, "--out", tmp_path)
    lines = [line for line in stdout.splitlines() if line.startswith("epoch ")]
    assert [line.partition(":")[0] for line in lines] == ["epoch 1/2", "epoch 2/2"]
    assert f"loss {read_log(tmp_path)[1]['loss']:.3f}" in lines[1]
    assert capsys.readouterr().err == ""
