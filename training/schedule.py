"""The weight of LMMD at each step of the paper's recipe."""

from lmmd import compute_ramp
from runtime.config import Settings


def compute_lambda(step: int, settings: Settings) -> float:
    """Lambda after `step` optimiser steps. The ramp is not in the paper: see docs/audit.md."""
    if settings.lam_schedule == "constant":
        return settings.lam
    return settings.lam * compute_ramp(step)


def describe_lambda(step_count: int, settings: Settings) -> str:
    """The values that lambda takes in a run of `step_count` steps."""
    if settings.lam_schedule == "constant" or settings.lam == 0:
        return f"lambda {settings.lam:g}"
    final_lambda = compute_lambda(step_count - 1, settings)
    return f"lambda ramped from 0 to {final_lambda:.3g} (--lam {settings.lam:g})"
