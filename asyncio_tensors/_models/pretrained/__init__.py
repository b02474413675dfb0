"""`load_pretrained`: a transformers model, from a folder that may be anywhere.

The library reads the files, and transformers does all that needs to know the architecture. While
the weights are read, its `from_pretrained` builds the model on a waiter. It then takes them as its
state dict, and renames, converts and ties them.

    load        the call, and the order of its steps
    files       the folder, its JSON files and its checkpoint
    settings    transformers' configurations, made of those files; and what is refused
    state       the state dict, whose tensors may still be on their way
    swaps       keeps what `from_pretrained` swaps from other threads
    adopt       `from_pretrained`, with what it has loaded checked
"""

from .load import blocking_load_pretrained, load_pretrained
