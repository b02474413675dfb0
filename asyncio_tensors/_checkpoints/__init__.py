"""Checkpoints: a training state, saved in the background as a folder of steps.

state        nested state as JSON and named arrays
snapshot     a copy of the arrays, in memory that is kept between saves
background   holds up Python's exit for a save, and fails it for one that failed unheard
restore      reads a step
checkpoints  the public classes
tensors      torch's tensors as operands, and new ones
ranks        the storage writer for torch.distributed.checkpoint
resharding   its reader
storage      what those two share
"""

from .checkpoints import BlockingCheckpoints, Checkpoints
from .ranks import StorageWriter
from .resharding import StorageReader
