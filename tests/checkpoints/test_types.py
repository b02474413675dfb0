"""Types that come back through `out`, and as plain values without it; and loading a part."""

import enum
import signal
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pytest

import asyncio_tensors as at

from .states import assert_same, tiles

pytestmark = pytest.mark.anyio


class Moments(NamedTuple):
    count: Any
    mean: Any


@dataclass(frozen=True, slots=True)
class Config:
    rate: Any
    mode: Any = None


@dataclass
class Derived:
    width: int
    seen: int = field(init=False)

    def __post_init__(self):
        self.area = self.width**2


class Mode(enum.StrEnum):
    LORA = enum.auto()
    FULL = enum.auto()


class Parts(enum.Flag):
    HEAD, BODY = 1, 2


class Version(str):
    __slots__ = ()


class Holder:
    def __init__(self, state):
        self.state, self.threads = state, []

    def state_dict(self):
        self.threads.append(threading.get_ident())
        return self.state

    def load_state_dict(self, state):
        self.threads.append(threading.get_ident())
        self.state = state


class Foreign:
    def __init__(self, array):
        self.__dlpack_device__, self._array = array.__dlpack_device__, array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


@pytest.fixture
def again(tmp_path):
    """Saves a state, and loads it with these options."""

    def again(state, **options):
        with at.sync.Checkpoints(tmp_path) as checkpoints:
            checkpoints.save(1, state)
            return checkpoints.load(**options)

    return again


CASES = {  # what is saved, its plain value, and another of its type
    "named tuple": (Moments(3, [Mode.FULL]), (3, ["full"]), Moments(0, [Mode.LORA])),
    "dataclass": (Config(0.5, Path("a")), {"rate": 0.5, "mode": "a"}, Config(0)),
    "enum": (Mode.FULL, "full", Mode.LORA),
    "flags": (Parts.HEAD | Parts.BODY, 3, Parts(0)),
    "path": (PurePosixPath("/a/b"), "/a/b", PurePosixPath()),
    "dtype": (np.dtype("bfloat16"), "bfloat16", np.dtype("f4")),
    "big-endian dtype": (np.dtype(">u2"), ">u2", np.dtype("f4")),
    "scalar type": (np.float16, "float16", np.int8),
    "str": (Version("2.1"), "2.1", Version()),
    "dict": (defaultdict(list, a=[1]), {"a": [1]}, defaultdict(list, b=[])),
    "plain keys": (*[Counter({0.5: 1, None: 2, (1, b"a"): 3, float("inf"): 4})] * 2, {}),
    "NumPy keys": ({np.int64(7): 1, np.int64(8): 2}, {7: 1, 8: 2}, {np.int64(0): 0}),
    "enum keys": ({(Mode.FULL, 1): 0}, {("full", 1): 0}, {(Mode.LORA, 0): 0}),
    "more items": ([Mode.FULL, Mode.LORA], ["full", "lora"], [Mode.LORA]),
}


@pytest.mark.parametrize(("value", "plain", "example"), CASES.values(), ids=CASES)
def test_a_type_comes_back_through_out_and_else_as_its_plain_value(again, value, plain, example):
    before = repr(example)
    assert repr(again({"v": value})["v"]) == repr(plain)
    found = again({"v": value}, out={"v": example})["v"]
    assert (type(found), repr(found), repr(example)) == (type(value), repr(value), before)


def test_the_stored_step_of_typed_values_gets_its_types_back():
    out = [Holder(None), Moments(0, np.zeros(2, "f4")), None, Mode.FULL, Path()]
    found = at.sync.Checkpoints(Path(__file__).with_name("version_2")).load(1, out=out)
    assert repr(found[1:5]) == repr(
        [Moments(3, np.ones(2, "f4")), {"rate": 0.5}, Mode.LORA, Path("runs/a")]
    )
    assert out[0].state["w"].tolist() == [1, 1]


def test_arrays_in_records_and_under_typed_keys_are_filled(again):
    def state(value):
        return Config(Moments(np.full(2, value), {Mode.FULL: np.full(1, value)}), {0.5: np.ones(1)})

    found = again(state(7), out=(out := state(0)))
    assert found.rate.count is out.rate.count
    assert (found.rate.count.tolist(), out.rate.mean[Mode.FULL].tolist()) == ([7, 7], [7])


def test_what_a_dataclass_derives_from_its_fields_follows_them(again):
    (saved := Derived(3)).seen = 5
    assert vars(again(saved, out=Derived(1))) == {"seen": 5, "width": 3, "area": 9}


def test_the_other_attributes_of_a_dataclass_are_saved(again):
    class Slotted(Config):
        __slots__ = ("best",)

    class Cached(Derived):
        lock = cached_property(lambda _: threading.Lock())

    saved = Cached(3)
    saved.area, saved.history, _ = -1, np.ones(1), saved.lock
    assert_same(again(saved), expected := {"width": 3, "area": -1, "history": np.ones(1)})
    assert_same(vars(again(saved, out=Cached(1))), expected)
    object.__setattr__(slotted := Slotted(1), "best", 0.3)
    assert again(slotted, out=Slotted(0)).best == 0.3
    saved.other = object()
    with pytest.raises(TypeError, match=r"(?s)\['other'\] is of type object;.*asdict"):
        again(saved)


@dataclass(frozen=True)
class TrainState:
    params: Any
    apply: Any = field(metadata={"pytree_node": False})
    tx: Any = field(default=Moments(min, max), metadata={"static": True})
    name: str = field(default="", metadata={"static": True})


def test_functions_in_static_fields_come_from_out_at_the_same_place(again):
    state = {"g": TrainState(1, abs, name="a"), "d": TrainState(2, len)}
    found = again(state, out={"g": TrainState(0, abs)})
    assert found == {"g": state["g"], "d": {"params": 2, "name": ""}}
    with pytest.raises(ValueError, match="supply the static field 'apply'"):
        again(state, out={"g": TrainState(0, None)})
    with pytest.raises(TypeError, match=r"\['rate'\].*static"):
        again(Config(abs))


@pytest.mark.parametrize("out", [None, {"rows": at.Ragged(np.zeros(1), [0, 1])}])
def test_a_ragged_comes_back_with_only_its_own_rows_stored(again, out):
    rows = again({"rows": at.Ragged(np.arange(9), [0, 2, 3, 6, 9])[1:3]}, out=out)["rows"]
    assert ([row.tolist() for row in rows], len(rows.values)) == ([[2], [3, 4, 5]], 4)


def test_an_object_as_out_is_told_its_key(again):
    with pytest.raises(KeyError, match=r"out=\{'model': \.\.\.\}"):
        again({"n": 1, "model": Holder({"w": 1})}, out=Holder({"w": 0}))


def test_an_array_of_another_framework_comes_back_as_numpys_or_fills_out(again):
    assert_same(again([Foreign(np.arange(3))]), [np.arange(3)])
    again([np.arange(3)], out=[Foreign(zeros := np.zeros(3, int))])
    assert zeros.tolist() == [0, 1, 2]


async def test_an_object_is_restored_on_the_callers_thread_and_its_arrays_left_alone(tmp_path):
    state = {"rows": np.arange(5), "to": Path("a"), "dtype": np.dtype("f2"), np.int8(1): Holder(2)}
    fresh = Holder({"rows": (shared := np.zeros(5, int)), "to": None, 1: (inner := Holder(0))})
    async with at.Checkpoints(tmp_path) as checkpoints:
        await checkpoints.save(1, {"buffer": (saved := Holder(state)), "n": Path("b")})
        assert await checkpoints.load(out={"buffer": fresh}) == {"buffer": fresh, "n": "b"}
        assert (await checkpoints.load())["buffer"][1] == 2
    assert repr(fresh.state) == repr({**state, np.int8(1): inner})
    assert (inner.state, shared.any()) == (2, False)
    assert {*saved.threads, *fresh.threads} == {threading.get_ident()}


def test_an_object_takes_a_bare_state_dict_that_was_saved(again):
    again({"a": {"n": 5}}, out={"a": (holder := Holder({}))})
    assert (holder.state, set(holder.threads)) == ({"n": 5}, {threading.get_ident()})


class Other(NamedTuple):
    mean: Any
    count: Any


class WriteOnly:
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("value", "example", "error", "message"),
    [
        (Moments(1, 2), Other(0, 0), ValueError, r"out\['v'\].*fields 'mean', 'count', not"),
        (Config(1), Derived(1), ValueError, "fields 'width', not 'mode', 'rate'"),
        (Mode.FULL, enum.Enum("Mode", "LORA").LORA, ValueError, "no member 'FULL'"),
        (Holder([Mode.FULL]), Holder([]), ValueError, r"out\['v'\]\[0\].*no example.*Mode"),
        (Holder([Holder(1)]), Holder([]), ValueError, "no example.*Holder"),
        ({}, {"a": Holder(0)}, KeyError, "no state for out"),
        (WriteOnly(), WriteOnly(), TypeError, "no load_state_dict"),
    ],
)
def test_an_out_that_does_not_fit_is_refused_untouched(again, value, example, error, message):
    out = {"w": np.zeros(2), "first": Holder(0), "v": example}
    with pytest.raises(error, match=message):
        again({"w": np.ones(2), "first": Holder(1), "v": value}, out=out)
    assert (out["w"].any(), out["first"].state) == (False, 0)


class Labelled(list):
    def __init__(self):
        self.label = "would be lost"


@pytest.mark.parametrize(
    "value",
    [
        {Parts.HEAD: 0, 1: 0},
        {float("nan"): 0},
        {Config(1): 0},
        {np.datetime64(1, "ns"): 0},
        Labelled(),
        Holder(Holder(0)),
        Holder,
        np.dtype("i1,i1"),
    ],
)
def test_what_would_not_come_back_is_refused(again, value):
    with pytest.raises(TypeError, match=r"state\['v'\]"):
        again({"v": value})


def test_a_signal_handler_may_save_and_wait_amid_a_state_dict_or_its_load(tmp_path):
    class Signalled(Holder):
        def state_dict(self):
            signal.raise_signal(signal.SIGUSR1)
            return 1

        def load_state_dict(self, state):
            self.state_dict()

    def handler(*_):
        checkpoints.save(len(checkpoints.steps()) + 10, None)
        checkpoints.wait()

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with at.sync.Checkpoints(tmp_path) as checkpoints:
            checkpoints.save(1, Signalled(0))
            checkpoints.wait()
            checkpoints.load(1, out=Signalled(0))
            assert checkpoints.steps() == [10, 1, 12, 13]
    finally:
        signal.signal(signal.SIGUSR1, before)


async def test_only_reads_its_keys_and_leaves_the_rest_of_out_alone(tmp_path):
    state = {"model": {"w": np.ones(8)}, "moments": np.ones(1000), Mode.FULL: 3}
    out = {"model": {"w": np.zeros(8)}, "moments": np.zeros(1000), "more": Holder(0)}
    async with at.Checkpoints(tmp_path, snapshot_bytes=64) as checkpoints:
        await checkpoints.save(1, state)
        await checkpoints.wait()
        max(tiles(tmp_path), key=lambda path: path.stat().st_size).unlink()
        assert_same(await checkpoints.load(only=["model"], out=out), {"model": state["model"]})
        assert (out["model"]["w"].all(), out["moments"].any()) == (True, False)
        assert await checkpoints.load(only=[Mode.FULL]) == {"full": 3}
        with pytest.raises(KeyError, match="no 'w'; its keys are 'model', 'moments'"):
            await checkpoints.load(only=["w"])
        with pytest.raises(TypeError, match="list of keys"):
            await checkpoints.load(only="model")
        await checkpoints.save(2, Holder(Config(1, 2)))
        assert await checkpoints.load(only=["mode"]) == {"mode": 2}
        await checkpoints.save(3, [1])
        with pytest.raises(TypeError, match="holds a list"):
            await checkpoints.load(only=[0])
