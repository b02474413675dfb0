"""A state of many plain values is written and read in steps, between which the GIL is free."""

import json
import random

import pytest

import asyncio_tensors as at
from asyncio_tensors._core import JsonScanner, jsonscan
from asyncio_tensors._formats import Manifest, manifest

COUNT = 100_000
STATES = {
    "floats": lambda: [n / 7 for n in range(COUNT)],
    "strings": lambda: [f"[{n}],{{" for n in range(COUNT)],
    "pairs": lambda: {"dict": [[n, {"tuple": [n, None]}] for n in range(COUNT // 2)]},
}


@pytest.mark.parametrize("make", STATES.values(), ids=STATES)
def test_no_one_call_of_json_handles_a_whole_manifest(make, monkeypatch):
    state, sizes, encode, decode = make(), [], json.JSONEncoder.encode, json.JSONDecoder.raw_decode

    def encoding(*arguments):
        sizes.append(len(text := encode(*arguments)))
        return text

    def decoding(decoder, text, idx=0):
        sizes.append(len(text) - idx)
        return decode(decoder, text, idx)

    with monkeypatch.context() as patch:
        patch.setattr(json.JSONEncoder, "encode", encoding)
        patch.setattr(json.JSONDecoder, "raw_decode", decoding)
        patch.setattr(jsonscan, "_decode", json.JSONDecoder().raw_decode)
        patch.setattr(manifest, "yield_gil", lambda: sizes.append(0))
        data = Manifest({}, state, commit=1).encode()
        assert sizes.count(0) > COUNT // 1000
        assert Manifest.parse(memoryview(data), at.Limits()).state == state
    assert max(sizes) < 600_000 < len(data) // 2
    assert json.dumps(state).encode() in data


def test_reading_in_steps_agrees_with_json_on_whole_and_damaged_text(monkeypatch):
    monkeypatch.setattr(jsonscan, "_WINDOW", 32)
    monkeypatch.setattr(jsonscan, "_RUN_CHARS", 24)
    rng = random.Random(0)

    def value(depth):
        parts = [value(depth - 1) for _ in range(rng.randrange(7) if depth else 0)]
        plain = [rng.random(), -1e-30, 12345, None, True, 'a,"]', "\N{SNOWMAN}" * 20]
        return rng.choice([*plain, *[parts] * 5, {f"{n},": each for n, each in enumerate(parts)}])

    def in_steps(text):
        found = (scanner := JsonScanner(memoryview(text.encode()))).tree()
        scanner.end()
        return found

    for _ in range(600):
        text = json.dumps(whole := [value(3), value(2)])
        assert in_steps(text) == whole
        cut = rng.randrange(len(text))
        text = text[:cut] + rng.choice(["", *', ]["1']) + text[cut + rng.randrange(2) :]
        try:
            expected = json.loads(text)
        except ValueError:
            with pytest.raises(at.FormatError):
                in_steps(text)
        else:
            assert in_steps(text) == expected


def test_the_deepest_state_may_hold_a_long_list(tmp_path):
    state = list(range(COUNT))
    for _ in range(63):
        state = {"a": state}
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        assert checkpoints.load(out=state) == state
