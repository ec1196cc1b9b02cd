"""Gated attention-based multiple instance learning (ABMIL; Ilse et al. 2018).

    logits, attention = ABMIL(d, classes)(bag)     # (N, d) -> (classes,), (N,)

A bag holds the embeddings of one slide's N patches. The paper says only "standard ABMIL", so the
layer sizes are the usual ones in pathology. Not in the paper: the input is standardised, and the
classifier is initialised to zero.
"""

import torch
from torch import Tensor, nn


class GatedPooling(nn.Module):
    """z = sum_k a_k h_k, with a = softmax_k(w' (tanh(V h_k) * sigmoid(U h_k))).

    h_k is the projection of patch k's embedding, after standardising it with the buffers `mean`
    (d,) and `scale` (). The caller sets them from the training patches, so that one learning rate
    suits every encoder.

    Args:
        d: The size of a patch embedding.
        width: The size of h_k and z.
        gate_width: The output size of V and U.
        dropout: The dropout probability on h_k.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self, d: int, width: int = 512, gate_width: int = 256, dropout: float = 0.25
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(d))
        self.register_buffer("scale", torch.ones(()))
        self.embed = nn.Sequential(nn.Linear(d, width), nn.ReLU(inplace=True), nn.Dropout(dropout))
        self.V = nn.Linear(width, gate_width)
        self.U = nn.Linear(width, gate_width)
        self.w = nn.Linear(gate_width, 1, bias=False)

    def compute_attention(self, bag: Tensor) -> tuple[Tensor, Tensor]:
        """Pool `bag` (..., N, d). Returns z (..., width) and the attention weights a (..., N)."""
        h = self.embed((bag - self.mean).div_(self.scale))  # (..., N, width)
        scores = self.w(self.V(h).tanh() * self.U(h).sigmoid())  # (..., N, 1)
        a = scores.softmax(-2)
        z = a.mT @ h  # (..., 1, width)
        return z.squeeze(-2), a.squeeze(-1)

    def forward(self, bag: Tensor) -> Tensor:  # (..., N, d) -> (..., width)
        z, _ = self.compute_attention(bag)
        return z


class ABMIL(nn.Module):
    """A slide classifier: gated attention pooling `f`, then a linear layer `g`.

    Args:
        d: The size of a patch embedding.
        classes: The number of classes.
        width: The size of the slide embedding.
    """

    def __init__(self, d: int, classes: int, width: int = 512) -> None:
        super().__init__()
        self.f = GatedPooling(d, width)
        self.g = nn.Linear(width, classes)
        # With few slides, a randomly initialised g can train the attention to ignore the lesion.
        nn.init.zeros_(self.g.weight)
        nn.init.zeros_(self.g.bias)

    def forward(self, bag: Tensor) -> tuple[Tensor, Tensor]:
        """Map `bag` (..., N, d) to logits (..., classes) and attention weights (..., N)."""
        z, attention = self.f.compute_attention(bag)
        return self.g(z), attention
