"""`load_model`: a source's tensors into a torch module.

torch's own `load_state_dict` finishes every load. A weight that it would only copy into is read in
place beforehand, and stands for itself in the state dict. Whatever a hook may look at is read into
a tensor of its own, as `torch.load` would give it.

    load        the call, and the order of its steps
    entries     the source, as the names and values of a state dict
    weights     the module's tensors, and which of them hooks can reach
    plan        what is allocated and read, and where to
    finish      `load_state_dict`, with its copies checked
    shards      the part of a DTensor that this rank holds
    threads     the caller's torch settings, on the thread that does all this
    placement   the device and the dtype, in torch's terms
    pretrained  `load_pretrained`, which leaves the module to transformers
"""

from .finish import IncompatibleKeys
from .load import blocking_load_model, load_model
from .pretrained import blocking_load_pretrained, load_pretrained
from .threads import TorchThread
