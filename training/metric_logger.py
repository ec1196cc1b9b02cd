"""The means of a run's metrics over each epoch, for the progress bar and log.jsonl."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from storage.files import JsonObject


@dataclass
class MetricLogger:
    """Sums stay on the device, so logging a step does not make the host wait for it."""

    log: list[JsonObject] = field(default_factory=list)  # one entry for each finished epoch
    sums: dict[str, Tensor | float] = field(default_factory=dict)  # over the current epoch

    def log_metrics(self, **metrics: Tensor | float) -> None:
        """Add one step's values. `loss` must be among them."""
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                value = value.detach()
            self.sums[name] = self.sums.get(name, 0) + value

    @torch.no_grad()
    def log_scale(self, z: Tensor, initial_z: Tensor) -> None:
        """Log the standard deviation of z (n, d), over that of the untrained model's output."""
        variance_ratio = z.var(0).sum() / initial_z.var(0).sum().clamp_min(1e-30)
        self.log_metrics(scale=variance_ratio.sqrt())

    def log_target_proportions(self, scores: Tensor) -> None:
        """Log the proportion of the target's rows that `scores` (n, C) assign to each class."""
        predictions = F.one_hot(scores.argmax(1), scores.shape[1])
        self.log_metrics(target_shares=predictions.float().mean(0))

    def compute_mean_metrics(self, step_count: int) -> JsonObject:
        """Raises FloatingPointError if the mean loss is not finite."""
        means: JsonObject = {}
        for name, total in self.sums.items():
            mean = total / step_count
            means[name] = mean.tolist() if isinstance(mean, Tensor) else round(mean, 12)
        if not math.isfinite(means["loss"]):
            raise FloatingPointError(
                f"the loss is {means['loss']} in epoch {len(self.log) + 1}, so training stopped. "
                "Lower --lr and --lr-lora, or try --precision fp32"
            )
        return means

    def format_mean_metrics(self, step_count: int) -> str:
        parts = []
        for name, mean in self.compute_mean_metrics(step_count).items():
            if isinstance(mean, list):
                parts.append(f"{name} " + "/".join(f"{proportion:.0%}" for proportion in mean))
            else:
                parts.append(f"{name} {mean:.3f}")
        return ", ".join(parts)

    def finish_epoch(self, step_count: int) -> None:
        self.log.append({"epoch": len(self.log) + 1} | self.compute_mean_metrics(step_count))
        self.sums = {}
