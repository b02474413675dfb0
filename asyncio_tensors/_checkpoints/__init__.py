"""Checkpoints: a training state, saved in the background as a folder of steps.

state        nested state as JSON and named arrays, and back
snapshot     a copy of the arrays, in memory that is kept between saves
restore      reads a step
checkpoints  the public classes
ranks        the storage writer and reader for torch.distributed.checkpoint
"""

from .checkpoints import BlockingCheckpoints, Checkpoints
from .ranks import StorageReader, StorageWriter
