"""Tools for testing code that moves tensors."""

from ._simulated import SimulatedDevice

__all__ = ["SimulatedDevice"]
