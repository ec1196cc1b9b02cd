"""Saves a run's state after each epoch, and restores it."""

import io
import json
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from storage import filenames
from storage.files import JsonObject
from storage.output_directory import OutputDirectory
from training.model import get_trainable_state_dict, load_trainable_state_dict

LOAD_ERRORS = (OSError, RuntimeError, EOFError, pickle.UnpicklingError, LookupError, ValueError)


class TrainingState(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.GradScaler
    row_counts: list[int]  # of each domain


@dataclass(frozen=True)
class Checkpointer:
    output: OutputDirectory
    path_prefix: str = ""  # of the checkpoint's and the log's names

    def save_checkpoint(self, state: TrainingState, log: list[JsonObject]) -> None:
        """Write checkpoint.pt and log.jsonl."""
        content = {
            "model": get_trainable_state_dict(state.model),
            "sizes": state.row_counts,
            "log": log,
            "optimizer": state.optimizer.state_dict(),
            "scaler": state.scaler.state_dict(),
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        self.output.write_bytes(self.path_prefix + filenames.CHECKPOINT, buffer.getvalue())
        self.write_log(log)

    def write_log(self, log: list[JsonObject]) -> None:
        log_text = "".join(json.dumps(entry) + "\n" for entry in log)
        self.output.write_text(self.path_prefix + filenames.LOG, log_text)

    def restore_checkpoint(self, state: TrainingState) -> list[JsonObject]:
        """Restore `state`, except for its learning rates, and return the finished epochs' log.

        If there is no usable checkpoint, nothing is restored, and the log is empty.
        """
        path = self.output.path / self.path_prefix / filenames.CHECKPOINT
        if not path.exists():
            return []
        try:
            content = torch.load(path, "cpu", weights_only=True)
            row_counts = content["sizes"]
        except LOAD_ERRORS:
            print(f"{path} is corrupt, so training starts again")
            return []
        if row_counts != state.row_counts:  # a slide that failed before has been read since
            return []
        load_trainable_state_dict(state.model, content["model"])
        optimizer_state = state.optimizer.state_dict() | {"state": content["optimizer"]["state"]}
        state.optimizer.load_state_dict(optimizer_state)
        if content["scaler"]:  # only in fp16
            state.scaler.load_state_dict(content["scaler"])
        self.write_log(content["log"])  # a kill may have come between the two files
        print(f"Resuming after epoch {len(content['log'])}")
        return content["log"]
