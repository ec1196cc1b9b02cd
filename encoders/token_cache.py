"""Each patch's tokens after the frozen first half of the encoder, within a memory budget."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

MAX_HOST_BYTES = 8e9  # for tokens that do not fit on a GPU


@dataclass
class TokenCache:
    """It fills in order of arrival, first the device and then the host, and evicts nothing."""

    remaining_bytes: float
    host_remaining_bytes: float
    on_device: dict[str, Tensor] = field(default_factory=dict)  # by file: (T, width)
    on_host: dict[str, Tensor] = field(default_factory=dict)

    def add_tokens(self, file: str, tokens: Tensor) -> None:
        if tokens.nbytes <= self.remaining_bytes:
            self.on_device[file] = tokens.clone()  # a view would keep its whole batch alive
            self.remaining_bytes -= tokens.nbytes
        elif tokens.nbytes <= self.host_remaining_bytes:
            self.on_host[file] = tokens.to("cpu", copy=True)
            self.host_remaining_bytes -= tokens.nbytes


def create_token_cache(device: torch.device, budget_bytes: float) -> TokenCache:
    """For a GPU, the host holds up to twice `budget_bytes` more."""
    host_bytes = min(MAX_HOST_BYTES, 2 * budget_bytes) if device.type == "cuda" else 0
    return TokenCache(budget_bytes, host_bytes)
