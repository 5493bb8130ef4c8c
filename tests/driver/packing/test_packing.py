"""The C loops against NumPy's indexing, in each instruction set. NEON's run under qemu-user on other processors."""

import math

import numpy as np
import pytest

from pydelegate.axes import Axis
from pydelegate.binding import Binding, Conversion, Features, Piece
from pydelegate.driver.packing import INSTRUCTION_SETS, Port, fill_gaps
from pydelegate.driver.packing._packing import ffi
from pydelegate.errors import InputError
from pydelegate.npu.elements import FLOAT16, INT8

SIZES = (1, 2, 3, 5, 8, 16, 16, 17, 40, 100, 700, 9000)


def _copy_under_qemu(process, port, host, mapping, storing):
    transfers = list(port.transfers)
    starts = b"".join(ffi.buffer(each.starts, 16 * each.tiles) for each in transfers)
    table = ffi.buffer(transfers[0].table, 256) if transfers[0].table else bytes(256)
    head = np.array([storing, len(transfers), len(starts), host.nbytes, mapping.nbytes], np.int64)
    process.stdin.write(b"".join([head, ffi.buffer(port.transfers), table, starts, host, mapping]))
    process.stdin.flush()
    extreme = process.stdout.read(1) == b"\1"
    assert process.stdout.readinto(host) + process.stdout.readinto(mapping) == host.nbytes + mapping.nbytes
    return extreme


@pytest.fixture(scope="module", params=dict.fromkeys([*INSTRUCTION_SETS, "neon"]))
def copy(request):
    def port(piece, host, mapping, storing, name):
        made = Port(Binding(0, host.dtype.name, host.shape, (piece,), ()), mapping, storing, name)
        made.attach(host)
        return made

    if request.param in INSTRUCTION_SETS:
        yield lambda piece, host, *rest: port(piece, host, *rest, request.param).copy()
        return
    with request.getfixturevalue("under_qemu")() as process:
        yield lambda piece, *rest: _copy_under_qemu(process, port(piece, *rest, "portable"), *rest)


def _strides(random, sizes):
    """The axes in any order, some with gaps between them."""
    strides, stride = [0] * len(sizes), random.choice([1, 1, 1, 1, 1, 2])
    for axis in random.permutation(len(sizes)):
        strides[axis] = int(stride)
        stride = stride * sizes[axis] + random.choice([0, 0, 3, 16])
    return strides


def _places(start, sizes, strides):
    return start + np.tensordot(strides, np.indices(sizes), 1).ravel()


def _quantized(values, scale, zero):
    steps = (values / np.float32(scale)).astype(np.float64)
    return np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero, -128, 127).astype(np.int8)


def _converted(values, dtype, element, conversion, storing):
    table = np.frombuffer(conversion.table or bytes(range(256)), np.int8)
    if element.is_float:
        return values.astype(np.float16 if storing else np.float32)
    if storing:
        values = _quantized(values, conversion.scale, conversion.zero) if dtype == "float32" else values
        return table[(values.astype(int) - 128 * (dtype == "uint8")) % 256]
    signed = table[values.view(np.uint8)].astype(int)
    if dtype == "float32":
        return (signed - conversion.zero).astype(np.float32) * np.float32(conversion.scale)
    return signed + 128 * (dtype == "uint8")


@pytest.mark.parametrize("storing", [True, False])
@pytest.mark.parametrize(
    ("dtype", "element"), [("int8", INT8), ("uint8", INT8), ("float32", INT8), ("float32", FLOAT16)]
)
def test_any_strided_piece_is_converted_and_nothing_beside_it_changes(copy, storing, dtype, element):
    for seed in range(60):
        random = np.random.default_rng(seed)
        while math.prod(sizes := random.choice(SIZES, random.integers(1, 5)).tolist()) > 40_000:
            pass
        on_host, stored = _strides(random, sizes), _strides(random, sizes)
        table = random.bytes(256) if seed % 2 and not element.is_float else None
        conversion = Conversion(table, 0.25, int(random.integers(-128, 128)))
        piece = Piece(5, 6 * element.bytes, tuple(map(Axis, sizes, on_host, stored)), element, conversion)
        here, there = _places(5, sizes, on_host), _places(6, sizes, stored)
        host = random.integers(-600, 600, here.max() + 9)
        host = (host / 8 if dtype == "float32" else host).astype(dtype)  # eighths, so that many are ties
        memory = random.integers(-128, 128, there.max() + 9).astype(element.dtype)
        expected = [host.copy(), memory.copy()]
        if storing:
            expected[1][there] = _converted(host[here], dtype, element, conversion, storing)
        else:
            expected[0][here] = _converted(memory[there], dtype, element, conversion, storing)
        assert not copy(piece, host, memory.view(np.uint8), storing)
        assert np.array_equal(host, expected[0]) and np.array_equal(memory, expected[1]), (seed, piece.axes)


def _row(count, element, conversion=None):
    return Piece(0, 0, (Axis(count, 1, 1),), element, conversion or Conversion())


def test_every_half_converts_as_in_numpy_and_so_does_every_tie(copy):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    floats = np.empty(halves.size, np.float32)
    copy(_row(halves.size, FLOAT16), floats, halves.view(np.uint8), False)
    np.testing.assert_array_equal(floats, halves)
    finite = np.sort(floats[np.isfinite(floats)])
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.float32(65520))
    values = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    stored = np.empty(values.size, np.float16)
    copy(_row(values.size, FLOAT16), values, stored.view(np.uint8), True)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(stored.view(np.uint16), values.astype(np.float16).view(np.uint16))


@pytest.mark.parametrize("count", [3, 21, 9000])
def test_an_extreme_half_is_noticed_anywhere(copy, count):
    for value, extreme in [(65472, False), (-65472, False), *((v, True) for v in (65504, -65504, -np.inf, np.nan))]:
        for place in (0, count // 2, count - 1):
            floats, memory = np.zeros(count, np.float32), np.zeros(2 * count, np.uint8)
            floats[place] = value
            assert copy(_row(count, FLOAT16), floats, memory, True) == extreme
            assert copy(_row(count, FLOAT16), floats, memory, False) == extreme


def test_floats_out_of_range_saturate_when_quantised(copy):
    values = np.array([1e30, -1e30, np.inf, -np.inf, np.nan, 0.49999997, -0.5, 2.5] * 2, np.float32)
    memory = np.zeros(16, np.int8)
    copy(_row(16, INT8, Conversion(zero=3)), values, memory.view(np.uint8), True)
    assert memory.tolist() == [127, -128, 127, -128, -128, 3, 2, 6] * 2


@pytest.mark.parametrize(("values", "room"), [(7, 8), (8, 7)])
def test_a_piece_outside_its_memory_is_refused(values, room):
    with pytest.raises(InputError, match="outside"):
        Port(Binding(0, "int8", (values,), (_row(8, INT8),), ()), np.zeros(room, np.uint8), True)


def test_results_never_go_into_a_read_only_array():
    port = Port(Binding(0, "int8", (8,), (_row(8, INT8),), ()), np.zeros(8, np.uint8), storing=False)
    with pytest.raises(InputError, match="read-only"):
        port.attach(np.frombuffer(bytes(8), np.int8))


def test_packed_rows_are_followed_by_their_fill_up_to_the_token():
    piece = Piece(0, 1, (Axis(2, 2, 3), Axis(2, 1, 1)), INT8)
    binding = Binding(0, "uint8", (2, 2), (piece,), (Features(1, 2, 2, 1, INT8, packed=True, row_stride=3, fill=-5),))
    fill_gaps((binding,), 8, mapping := np.zeros(10, np.uint8))
    port = Port(binding, mapping, True)
    port.attach(np.array([0, 128, 129, 255], np.uint8))
    port.copy()
    assert mapping.view(np.int8).tolist() == [0, -128, 0, -5, 1, 127, -5, -5, 0, 0]
