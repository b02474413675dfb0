"""What the harnesses share."""

import io
import re
import warnings
from contextlib import contextmanager

import numpy as np

import asyncio_tensors as at
from asyncio_tensors._core import flatten, is_variable_spec, jsonscan
from asyncio_tensors._formats.registry import by_name

LIMITS = at.Limits(max_header_bytes=1 << 16, max_tensor_bytes=1 << 20, max_tensors=64)
NUMBERS = [b"%d" % (2**bits + step) for bits in (0, 7, 16, 31, 32, 63, 64) for step in (-1, 0)]
JSON_TOKENS = [
    *b'{} [] [[ ]] "" ": ", null true false NaN -Infinity 1e999 -0 -1 1.5 1e-2'.split(),
    *rb"\ud800 \ud83d\ude00 \u0000 \u00e9 \" \\ \n".split(),
    "é𝄞".encode(),
    *NUMBERS,
]
_WORD = re.compile(rb"""'[^']*'|"[^"]*"|[-\w.]+|\[[^][]*\]|\([^()]*\)""")


class Pipe(io.RawIOBase):
    """Bytes of unknown size, in short pieces."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._file.readinto(memoryview(buffer)[:1000])


def samples():
    """Tensors that every format can hold."""
    return {
        "weight": np.arange(6, dtype="f4").reshape(2, 3),
        "é/bias": np.array([-1, 7], "i2"),
        "mask": np.array([[[True], [False]]]),
    }


def saved(data, format, **options):
    file = io.BytesIO()
    at.sync.save(file, data, format=format, **options)
    return file.getvalue()


def parses(format, data):
    """Whether the parser alone takes the first header. Most inputs end here, with no engine."""
    parser = (by_name(format) if isinstance(format, str) else format).parse(0, len(data), LIMITS)
    view, reply = memoryview(data), None
    try:
        while True:
            want = parser.send(reply)
            wants = want if isinstance(want, list) else [want]
            assert all(offset >= 0 and 0 <= size <= 1 << 17 for offset, size in wants), wants
            pieces = [view[offset : offset + size] for offset, size in wants]
            if any(len(piece) < size for piece, (_, size) in zip(pieces, wants, strict=True)):
                assert not isinstance(want, list), "these are read with no check of the size"
                return False
            reply = pieces if isinstance(want, list) else pieces[0]
    except StopIteration:
        return True
    except at.TensorIOError:
        return False


def loaded(source, format=None):
    """The tensors, or None if they were refused."""
    try:
        return at.sync.load_dict(source, format=format, limits=LIMITS)
    except at.TensorIOError:
        return None


def through_the_engine(format, data, *, streams=True):
    """As `loaded`. One input in eight also goes through an archive and a pipe, which must agree."""
    if not parses(format, data):
        return None
    tensors = loaded(data, format)
    if sum(data) % 8:
        return tensors
    specs = None
    try:
        with at.sync.open_archive(data, format=format, limits=LIMITS) as archive:
            specs = dict(archive.specs)
            assert all(type(each) is str for each in archive.metadata.values())
            for name, spec in specs.items():
                array = archive.read(name)
                if not is_variable_spec(spec):
                    assert (array.shape, array.nbytes) == (spec.shape, spec.nbytes), spec
    except at.TensorIOError:
        assert tensors is None, "an archive refuses what load_dict takes"
    piped = loaded(Pipe(data), format) if streams else tensors
    if tensors is not None:
        assert list(specs) == list(tensors)
        assert piped is not None, "a pipe is refused where the same bytes in memory are not"
        assert_same(piped, tensors)
    return tensors


def opinion(peer, *args):
    """What another implementation makes of an input, or None if it fails in any way."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return peer(*args)
        except Exception:
            return None


def _values(array):
    """Its bytes, without the padding of a structured dtype."""
    if array.dtype.names is None:
        return array.tobytes() if array.nbytes else b""
    return [_values(array[name]) for name in array.dtype.names] if array.nbytes else b""


def assert_same(ours, theirs):
    ours, theirs = flatten(ours)[0], flatten(theirs)[0]  # ragged rows and text too
    assert ours.keys() == theirs.keys(), (list(ours), list(theirs))
    for name, array in ours.items():
        other = theirs[name]
        assert (array.dtype, array.shape) == (other.dtype, other.shape), name
        assert _values(array) == _values(other), name


@contextmanager
def patched(module, **values):
    before = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)


def narrow_window(data):
    """Lets inputs of a few hundred bytes cross the edges of the JSON scanner's window."""
    return patched(jsonscan, **({"_WINDOW": 64 + len(data) % 61} if len(data) % 2 else {}))


def mutate_text(text, bytewise, choice, tokens):
    """Change some bytes, or a whole word, which more often leaves the syntax whole."""
    words = list(_WORD.finditer(text))
    if not words or choice.random() < 0.5:
        return bytewise(text)
    old, other = choice.choice(words), choice.choice(words)
    new = choice.choice([choice.choice(tokens), other[0], old[0] + b"," + other[0]])
    return text[: old.start()] + new + text[old.end() :]


def mutate_in_place(data, bytewise, choice):
    """The offsets stay right."""
    start = choice.randrange(len(data) + 1)
    part = data[start : start + 8]
    return data[:start] + (bytewise(part) + part)[: len(part)] + data[start + 8 :]
