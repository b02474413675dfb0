"""`load_model` gives what `load_state_dict` gives, for modules that are generated from a seed."""

import random
from collections import OrderedDict
from itertools import chain

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize

import asyncio_tensors as at

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")


def linear():
    return nn.Linear(3, 3)


class Extra(nn.Linear):
    extra = None

    def __init__(self, saving):
        super().__init__(3, 3)
        if saving:
            counts = OrderedDict([(1, "1"), ("seen", torch.arange(3)), (None, [])])
            self.extra = {"scale": 0.1, "shape": (1, True, "2"), "counts": counts}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Resized(nn.Module):
    """Its extra state is a tensor, which says what child it has."""

    def __init__(self, saving):
        super().__init__()
        self.head = nn.Linear(3, 5 if saving else 2)

    def get_extra_state(self):
        return torch.tensor(self.head.out_features)

    def set_extra_state(self, state):
        self.head = nn.Linear(3, int(state), dtype=self.head.weight.dtype)


class Versioned(nn.Linear):
    def __init__(self, version):
        super().__init__(3, 3)
        self._version = version

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2 and prefix + "bias" in state:
            state[prefix + "bias"] = -state[prefix + "bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def hooked(module):
    """In its state dict, its biases have another name and its weights are turned over."""

    def swap(state, prefix, old, new):
        for name in [name for name in state if name.startswith(prefix)]:
            if name.endswith(old):
                state[name.removesuffix(old) + new] = state.pop(name)
            elif name.endswith("weight") and state[name].ndim:
                state[name] = state[name].flip(0)

    module._register_state_dict_hook(lambda _, state, prefix, __: swap(state, prefix, "bias", "b"))
    module._register_load_state_dict_pre_hook(lambda s, prefix, *_: swap(s, prefix, ".b", ".bias"))
    return module


def halved_afterwards(module):
    def halve(module, keys):
        module.weight.data.mul_(0.5)
        keys.unexpected_keys[:] = [name for name in keys.unexpected_keys if "stray" not in name]

    module.register_load_state_dict_post_hook(halve)
    return module


def old_norm(saving, version):
    norm = nn.BatchNorm1d(3)
    if saving:
        norm._version, norm.num_batches_tracked = version, None
    return norm


def tied(first, second):
    second.weight = first.weight
    return nn.ModuleDict({"tied": first, "tied_too": second})


def shared(module):
    return nn.ModuleDict({"tied": module, "tied_too": module})


def scalar(saving):
    return nn.ParameterDict({"gain": torch.ones([1] * saving)})


LAYERS = [
    lambda saving: linear(),
    lambda saving: nn.GRU(2, 2),
    lambda saving: nn.BatchNorm1d(3),
    lambda saving: old_norm(saving, 1),
    lambda saving: old_norm(saving, 2),
    lambda saving: Versioned(1 if saving else 2),
    lambda saving: Versioned(2),
    Extra,
    Resized,
    scalar,
    lambda saving: hooked(linear()),
    lambda saving: halved_afterwards(linear()),
    lambda saving: parametrize.register_parametrization(linear(), "weight", Doubled()),
    lambda saving: parametrizations.weight_norm(linear()),
    lambda saving: (nn.utils if saving else parametrizations).weight_norm(linear()),
    lambda saving: linear() if saving else nn.LazyLinear(3),
    lambda saving: nn.BatchNorm1d(3) if saving else nn.LazyBatchNorm1d(),
    lambda saving: tied(linear(), linear()),
    lambda saving: tied(linear(), hooked(linear())),
    lambda saving: tied(halved_afterwards(linear()), linear()),
    lambda saving: shared(linear()),
    lambda saving: shared(halved_afterwards(linear())),
]
CONTAINERS = [lambda module: module] * 3 + [hooked, checkpoint_wrapper]


def generated(seed, *, saving=False):
    choices = random.Random(seed)
    torch.manual_seed(seed + saving)

    def tree(depth):
        if depth == 2 or (depth and choices.random() < 0.6):
            return choices.choice(LAYERS)(saving)
        children = nn.Sequential(*(tree(depth + 1) for _ in range(choices.randint(1, 3))))
        return choices.choice(CONTAINERS)(children) if depth else children

    return tree(0)


def saved(seed, choices, path):
    """A state dict as torch would read it from the file, perhaps with a fault."""
    module = generated(seed, saving=True)
    for tensor in chain(module.parameters(), module.buffers()):
        tensor.data.copy_(torch.rand(tensor.shape) * 9)
    state = module.state_dict()
    names = [name for name in state if "tied" not in name]
    fault = choices.choice(["none", "none", "none", "missing", "stray", "plain", "shape"])
    if fault == "missing" and names:
        del state[choices.choice(names)]
    elif fault in ("stray", "plain"):
        state[choices.choice(["stray", "0.stray"])] = torch.ones(1) if fault == "stray" else 3
    elif fault == "shape" and (names := [name for name in names if name.endswith("bias")]):
        state[choices.choice(names)] = torch.ones(7)
    if all(map(torch.is_tensor, state.values())) and choices.random() < 0.3:
        at.sync.save(path, state, format="safetensors")
        return dict(state)
    torch.save(state, path, _use_new_zipfile_serialization=choices.random() < 0.8)
    return torch.load(path)


def tensors(module):
    return dict(
        chain(
            module.named_parameters(remove_duplicate=False),
            module.named_buffers(remove_duplicate=False),
        )
    )


def described(module):
    firsts = {}
    return [
        [
            (name, firsts.setdefault(id(each), name), type(each), each.dtype, each.requires_grad)
            for name, each in tensors(module).items()
        ],
        [None if nn.parameter.is_lazy(t) else t.tolist() for t in tensors(module).values()],
        [repr(each.extra) for each in module.modules() if isinstance(each, Extra)],
    ]


def expectation(seed, state, strict, dtype):
    """The module that torch gives, and its keys or the kinds of its errors."""
    module = generated(seed).to(dtype)
    lists = []
    module.register_load_state_dict_post_hook(lambda _, keys: lists.extend(keys))
    try:
        return module, module.load_state_dict(state, strict=strict)
    except RuntimeError as error:
        kinds = [KeyError] * (strict and any(lists)) + [ValueError] * (
            "size mismatch" in str(error)
        )
        return module, kinds


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_values_ties_keys_and_errors_are_those_of_torch(device, tmp_path):
    outcomes = set()
    for seed in range(80):
        choices, path = random.Random(-seed), tmp_path / str(seed)
        state = saved(seed, choices, path)
        strict, dtype = choices.random() < 0.5, choices.choice([None, None, torch.float64])
        theirs, expected = expectation(seed, state, strict, dtype)
        with torch.device(device):
            ours = generated(seed)
        try:
            found = at.sync.load_model(ours, path, strict=strict, dtype=dtype)
        except (KeyError, ValueError) as error:
            found = error
        if isinstance(expected, list):
            assert type(found) in expected, (seed, found)
        elif isinstance(found, Exception):  # torch has nothing to compare with what stays on meta
            assert expected.missing_keys, (seed, found)
            assert "on the meta device" in str(found), (seed, found)
        else:
            spelled = [n.replace("_checkpoint_wrapped_module.", "") for n in expected[1]]
            assert (found[0], sorted(found[1])) == (expected[0], sorted(spelled)), seed
            # A new layer is random, and `dtype` leaves a buffer alone unless that is loaded.
            apart = ["_extra_state", ".head."] + ["running_"] * bool(dtype)
            if not any(part in name for part in apart for name in expected.missing_keys):
                assert described(ours) == described(theirs), seed
        if isinstance(found, Exception) and device == "meta":
            assert all(t.is_meta for name, t in tensors(ours).items() if ".head." not in name), seed
        outcomes.add(type(found))
    assert outcomes == {KeyError, ValueError, at.IncompatibleKeys}
