"""Inputs for test_paper.py, and a recorder of what a training command does."""

from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from helpers import read_log, run_script
from safetensors.torch import load_file
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lmmd
from inputs import demo
from training.batches import Batches
from training.model import get_trainable_state_dict


@dataclass
class Trace:
    """The recording of one training command."""

    directory: Path
    stdout: str = ""
    log: list = field(default_factory=list)  # one entry per epoch
    model: nn.Module | None = None
    optimizer: Optimizer | None = None
    initial_state: dict = field(default_factory=dict)  # the trainable tensors before training
    batches: list = field(default_factory=list)
    learning_rates: list = field(default_factory=list)  # by step, then by parameter group
    lmmd_calls: list = field(default_factory=list)  # the arguments of each call


def record_command(output_directory, *command):
    """Run a training command on the CPU, and return its Trace."""
    trace = Trace(output_directory)
    iterate_batches = Batches.iterate_batches
    compute_lmmd = lmmd.lmmd

    def record_batches(batches, optimizer, scheduler):
        trace.model = batches.model
        trace.optimizer = optimizer
        state = get_trainable_state_dict(batches.model)
        trace.initial_state = {name: tensor.clone() for name, tensor in state.items()}
        for batch in iterate_batches(batches, optimizer, scheduler):
            trace.batches.append(batch)
            yield batch

    def record_step(optimizer, *_):
        trace.learning_rates.append([group["lr"] for group in optimizer.param_groups])

    def record_lmmd(*arguments):
        trace.lmmd_calls.append([argument.detach() for argument in arguments])
        return compute_lmmd(*arguments)

    with (
        mock.patch.object(Batches, "iterate_batches", record_batches),
        mock.patch("lmmd.lmmd", record_lmmd),
        register_optimizer_step_pre_hook(record_step),
    ):
        trace.stdout = run_script(*command, "--device cpu --out", output_directory)
    trace.log = read_log(output_directory)
    return trace


def make_float64_lmmd_inputs():
    """Return z_s (7, 3), y_s (7,), z_t (5, 3) and p_t (5, 3). All but y_s require gradients."""
    z_s = torch.randn(7, 3).double()
    y_s = torch.arange(7) % 3
    z_t = 0.5 + torch.randn(5, 3).double()
    p_t = (2 * torch.randn(5, 3)).double().softmax(1)
    return z_s.requires_grad_(), y_s, z_t.requires_grad_(), p_t.requires_grad_()


def make_loss_inputs(domain_count):
    """Return each domain's embeddings, each domain's labels, and a classifier, in float64."""
    z = [torch.randn(9, 5).double() + k for k in range(domain_count)]
    y = [torch.arange(9) % 3] * domain_count
    return z, y, nn.Linear(5, 3).double()


def make_stained_images():
    """Return patches of two simulated hospitals, as uint8 (2, 3, height, width)."""
    rng = np.random.default_rng(0)
    images = [np.array(demo.simulate_patch(hospital, 1, rng)) for hospital in ("h1", "h4")]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def read_hospital_features(table, hospital):
    """Return all rows of the feature files beside `table` whose names start with `hospital`."""
    return torch.cat([load_file(path)["features"] for path in table.parent.glob(f"{hospital}*")])
