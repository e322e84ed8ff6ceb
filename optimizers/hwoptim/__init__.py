"""Fused drop-ins for `torch.optim`. The names in `__all__` are the whole public interface."""

from hwoptim.adamw import AdamW

__all__ = ["AdamW"]
