"""Any two layouts, copied by the planner's choice, give what NumPy's assignment gives."""

import itertools
import math

import anyio
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncio_tensors as at
from asyncio_tensors._core.spans import Span
from asyncio_tensors._devices import cast_kernel, strided
from asyncio_tensors._devices.strided import MAX_PITCH, Method, plan_copy
from asyncio_tensors._native import copy_on_host

from .host_kernels import launch
from .rigs import same, values

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def layouts(draw, shape, *, broadcast):
    """The shape of a base, and a function that gives a view of it with the wanted shape."""
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    base, index = [], []
    for axis in order:
        size = 1 if broadcast and draw(st.integers(0, 5)) == 5 else shape[axis]
        step = draw(st.sampled_from([1, 1, 1, 2, 3, -1, -2]))
        start, margin = draw(st.sampled_from([(0, 0), (0, 0), (1, 0), (0, 2), (3, 1)]))
        base.append(start + size * abs(step) + margin)
        index.append((slice(start, start + size * abs(step)), slice(None, None, step)))

    def view(array):
        for part in zip(*index, strict=True):
            array = array[part]
        array = array.transpose(tuple(np.argsort(order).tolist()))
        return np.broadcast_to(array, shape) if broadcast else array

    return tuple(base), view


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.sampled_from([2, 1, 3, 4, 7, 0, 16]), max_size=4)))
    dtype = draw(st.sampled_from(["u1", "i2", "f4", "f8", "c16"]))
    target, into = draw(layouts(shape, broadcast=False))
    source, out_of = draw(layouts(shape, broadcast=True))
    target, source = values(target, dtype), values(source, dtype, seed=1)
    expected = target.copy()
    into(expected)[...] = out_of(source)
    return target, into, source, out_of, expected


@settings(seeded, max_examples=300)
@given(cases())
def test_a_plan_pairs_the_same_bytes_in_a_form_that_its_method_allows(case):
    target, into, source, out_of, expected = case
    plan = plan_copy(Span.of(into(target)), Span.of(out_of(source)))
    for span in (plan.target, plan.source):
        if plan.method is Method.FLAT:
            assert span.strides == (1,)
        elif plan.method is Method.PITCHED:
            assert span.strides[1:] == (1,)
            assert span.shape[1] <= span.strides[0] <= MAX_PITCH
    plan.target.array()[...] = plan.source.array()
    assert same(target, expected)


@settings(seeded, max_examples=200)
@given(cases(), st.lists(st.floats(0, 1), max_size=4))
def test_a_copy_may_be_cut_at_any_bytes(case, cuts):
    target, into, source, out_of, expected = case
    spans = Span.of(into(target)).merged(), Span.of(out_of(source)).merged()
    nbytes = spans[0].nbytes
    edges = sorted({0, nbytes, *(int(cut * nbytes) for cut in cuts)})
    slot = Span.of(np.zeros(nbytes, np.uint8))
    for span in spans[::-1]:
        offset = 0
        for start, stop in itertools.pairwise(edges):
            for block in span.blocks(start, stop):
                twin = slot.packed(offset, block.shape)
                copy_on_host(*((block, twin) if span is spans[0] else (twin, block)))
                offset += block.nbytes
    assert same(target, expected)


@settings(seeded, max_examples=120)
@given(case=cases(), places=st.lists(st.integers(0, 3), min_size=2, max_size=2))
def test_a_copy_between_any_places(rig, make_pool, case, places):
    target, into, source, out_of, expected = case
    names = (rig.name, rig.names[-1], "pinned", "cpu")
    target, source = rig.put(target, names[places[0]]), rig.put(source, names[places[1]])
    with make_pool(16 << 10) as pool:
        anyio.run(lambda: at.copy(into(target), out_of(source), pool=pool))
    assert rig.holds(target, expected)


def span(shape, strides, address=0):
    return Span(address, shape, strides, None)


@pytest.mark.parametrize(
    ("view", "method", "shape"),
    [
        (lambda a: a, Method.FLAT, (400_000,)),
        (lambda a: a[::-1, ::-1].T, Method.FLAT, (400_000,)),
        (lambda a: a[None, 3:9, None], Method.FLAT, (12_000,)),
        (lambda a: a[:, 12:21], Method.PITCHED, (200, 36)),
        (lambda a: a[::2, 0], Method.PITCHED, (100, 4)),
        (lambda a: a[:, ::2], Method.PACKED, (50_000, 4)),
        (lambda a: a[::3, ::3], Method.PACKED, (67, 167, 4)),
    ],
)
def test_the_cheapest_method_is_chosen(view, method, shape):
    plan = plan_copy(*(Span.of(view(np.empty((200, 500), "f4"))) for _ in range(2)))
    assert (plan.method, plan.target.shape) == (method, shape)


def test_sizes_and_distances_past_32_bits():
    huge = span((2**20, 2**11, 4), (2**13, 4, 1))
    assert plan_copy(huge, huge).target.shape == (2**33,)
    rows = span((3, 2**30), (2**30, 1))
    assert plan_copy(span(rows.shape, (MAX_PITCH, 1)), rows).method is Method.PITCHED
    plan = plan_copy(span(rows.shape, (2**33, 1), 2**47), rows)
    assert plan.method is Method.PACKED
    _, [layout] = strided.launch_arguments(plan)
    assert (layout["count"], layout["unit"], layout["target"]) == (3 * 2**26, 16, 2**47)
    assert layout["target_strides"][:2].tolist() == [2**33, 16]


@settings(seeded, max_examples=200)
@given(case=cases(), swap=st.booleans(), most_blocks=st.sampled_from([1, 2, math.inf]))
def test_the_kernel_itself(case, swap, most_blocks):
    target, into, source, out_of, expected = case
    spans = [Span.of(into(target)), Span.of(out_of(source))]
    if swap and target.dtype.kind != "c":
        spans = [spans[0].swapped(target.itemsize), Span.of(out_of(source)[..., None])]
        into(expected).byteswap(inplace=True)
    if spans[0].nbytes:
        blocks, layout = strided.launch_arguments(plan_copy(*spans))
        launch(strided, min(blocks, most_blocks), layout)
    assert same(target, expected)


@pytest.mark.parametrize("architecture", ["75", "90"])
@pytest.mark.parametrize("module", [strided, cast_kernel], ids=["copy", "cast"])
def test_nvrtc_compiles_the_kernel(architecture, module):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    try:
        program = nvrtc.createProgram(module.KERNEL_SOURCE, "kernel.cu", (), ())
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"needs NVRTC: {error}")
    try:
        nvrtc.compileProgram(program, ["--std=c++17", "-ftz=true", f"-arch=sm_{architecture}"])
        assert not nvrtc.getProgramLog(program)
        assert module.KERNEL_NAME.encode() in nvrtc.getCUBIN(program)
        assert b".local" not in nvrtc.getPTX(program)  # no thread copies the argument
        assert b".ftz" not in nvrtc.getPTX(program)  # CuPy's option must flush no subnormal
    finally:
        nvrtc.destroyProgram(program)
