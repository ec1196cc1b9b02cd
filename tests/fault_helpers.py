"""Starts, interrupts and resumes training commands."""

import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from helpers import (
    ROOT,
    have_same_weights,
    read_directory,
    run_expecting_error,
    run_script,
    split_arguments,
)

from training.checkpoint import Checkpointer

POLL_INTERVAL = 0.002  # seconds


def restore_default_sigint_handler():
    """A process that a shell starts in the background ignores SIGINT, and so do its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start_training(command, output_directory):
    """Start `command` in another process, and return that process after its first checkpoint."""
    process = subprocess.Popen(
        [sys.executable, *split_arguments([*command, "--out", output_directory])],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=restore_default_sigint_handler,
    )
    while not (output_directory / "log.jsonl").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(POLL_INTERVAL)
    return process


def run_until_first_checkpoint(*command):
    """Run `command` in this process, and interrupt it after it saves a checkpoint."""
    save_checkpoint = Checkpointer.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpointer, "save_checkpoint", save_and_interrupt):
        with pytest.raises(SystemExit) as exit_info:
            run_script(*command)
    assert exit_info.value.code == 130


def assert_run_resumes(command, output_directory, uninterrupted_run):
    """`output_directory` is unfinished, and `command` completes it to equal `uninterrupted_run`."""
    assert not (output_directory / "metrics.json").exists()
    assert "has not finished" in run_expecting_error("eval.py", output_directory, "--target B")

    assert "Resuming after epoch" in run_script(*command, "--out", output_directory)
    assert have_same_weights(output_directory, uninterrupted_run)
    actual = read_directory(output_directory)
    expected = read_directory(uninterrupted_run)
    assert actual.keys() == expected.keys()
    for filename in ("log.jsonl", "predictions.csv", "metrics.json"):
        assert actual[filename] == expected[filename], filename
