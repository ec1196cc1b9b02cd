"""The default recipe, which is not in the paper. It imports only torch, NumPy and lmmd."""

from .estimator import RobustAdapter

__all__ = ["RobustAdapter"]
