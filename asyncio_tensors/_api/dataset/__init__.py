"""Datasets: `listing` finds the files, `describe` reads their headers, and `scan` joins them."""

from .batches import Batches, BlockingBatches
from .dataset import Dataset

__all__ = ["Batches", "BlockingBatches", "Dataset"]
