"""Checkpoints: a training state, saved in the background as a folder of steps.

state        nested state as JSON and named arrays
typed        the types that JSON lacks, as plain values and back
pretrained   what a step records of a transformers model, for its export
metrics      a step's numbers, and the best step
snapshot     a copy of the arrays, in memory that is kept between saves
background   holds up Python's exit for a save, and fails it for one that failed unheard
template     the `out` of a load
state_dicts  checks that the modules and optimizers of `out` fit, before anything is filled
restore      reads a step
checkpoints  the public classes
tensors      torch's tensors as operands, and new ones
ranks        the storage writer for torch.distributed.checkpoint
resharding   its reader
storage      what those two share
"""

from .checkpoints import BlockingCheckpoints, Checkpoints
from .history import History
from .ranks import StorageWriter
from .resharding import StorageReader
