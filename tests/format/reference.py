"""A plain decoder that follows docs/internals/format.md, for valid input. It shares nothing with comet.

Values come back as unsigned integers with their bits, since NumPy has no bfloat16.
"""

import struct
import zlib
from argparse import Namespace
from collections import Counter, OrderedDict, namedtuple
from math import prod
from pathlib import Path

import numpy as np

CHUNK, BLOCK = 8192, 256
Header = namedtuple(
    "Header",
    "size count seed step_inner step_count centre_inner centre_count low high origin lag "
    "dtype mode predictor width bias chunk_log2 patience dither",
)
HEADER = struct.Struct("<7Q2diI8B")
STORED = ["<u4", "<u2", "<u2", "<u8", None, "<u2", None, "<u8"]
TINY = [2.0**-149, 2.0**-24, 2.0**-133, 2.0**-1074]
KINDS = ["constant", "raw", "bitpack", "huffman"]


class Cursor:
    def __init__(self, data, at=0):
        self.data, self.at = data, at

    def take(self, size):
        self.at += size
        return self.data[self.at - size : self.at]

    def array(self, dtype, count):
        return np.frombuffer(self.take(np.dtype(dtype).itemsize * count), dtype)

    def number(self, size):
        return int.from_bytes(self.take(size), "little")

    def run(self):
        return self.take(self.number(8))

    def pad(self, multiple):
        self.at += -self.at % multiple


def bits_of(data):
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").astype(np.int64)


def fields(bits, count, width):
    return bits[: count * width].reshape(count, width) @ (1 << np.arange(width))


def packed_block(cursor, width):
    words = cursor.array("<u4", 8 * width)
    block = np.empty(BLOCK, np.int64)
    for lane in range(8):
        block[lane::8] = fields(bits_of(words[lane::8].tobytes()), 32, width)
    return block


def bitpack_body(cursor, blocks):
    widths = cursor.take(blocks)
    cursor.pad(4)
    return np.concatenate(
        [packed_block(cursor, byte & 127) - (1 << (byte & 127) - 1 if byte & 128 else 0) for byte in widths]
    )


def canonical_code(lengths):
    """Symbols by (length, word)."""
    code, word, before = {}, -1, min(lengths)
    for length, symbol in sorted(zip(lengths, range(256), strict=True)):
        word = word + 1 << length - before
        code[length, word], before = symbol, length
    return code


def read_symbols(bits, code):
    symbols, length, word = [], 0, 0
    for bit in bits.tolist():
        length, word = length + 1, 2 * word + bit
        if (length, word) in code:
            symbols.append(code[length, word])
            length = word = 0
    assert length == 0
    return symbols


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def group_dither(seed, index):
    high, low = divmod(mix((seed + 0x9E3779B97F4A7C15) % 2**64), 2**32)
    h = (low + index.astype(np.uint64) // 8 % 2**32 * 0x9E3779B1) % 2**32
    h = (h ^ h >> 16 ^ high) * 0x21F0AAAD % 2**32
    powers = np.array([pow(0x93D765DD, k + 1, 2**32) for k in range(8)], np.uint64)
    return ((h ^ h >> 15 | 1) * powers[index % 8]).astype("<u4").view("<i4").astype(np.float32) / 2**32


def pair_dither(seed, chunk, count):
    key = mix((mix(seed) + (chunk + 1) * 0x9E3779B97F4A7C15) % 2**64) >> 32
    position = np.arange(count, dtype=np.uint64)
    h = (key + position // 2 * 0x9E3779B1) % 2**32
    h = (h ^ h >> 16) * 0x21F0AAAD % 2**32
    h = (h ^ h >> 15) * 0x735A2D97 % 2**32
    half = h >> (16 * (position % 2))
    return (half % 2**15 * 256 + key % 256) / 2**23 - 0.5


class Stream:
    def __init__(self, data):
        cursor = Cursor(data)
        self.data = data
        self.header = header = Header(*HEADER.unpack(cursor.take(88)))
        self.steps = cursor.array("<f8" if header.dtype == 3 else "<f4", header.step_count)
        cursor.pad(8)
        self.centres = cursor.array("<i2", header.centre_count)
        cursor.pad(8)
        self.lengths_at = cursor.at
        if header.width:
            self.code = canonical_code(fields(bits_of(cursor.take(128)), 256, 4).tolist())
        self.directory_at = cursor.at
        entries = cursor.array("<u8", -(-header.count // CHUNK)).tolist()
        self.chunks = [
            (entry % 2**44 * 8, (entry >> 44) % 2**16 * 8, KINDS[entry >> 60]) for entry in entries
        ]

    def values(self):
        chunks = [self.chunk(number) for number in range(len(self.chunks))]
        return np.concatenate([np.empty(0, STORED[self.header.dtype]), *chunks])

    def chunk(self, number):
        offset, size, kind = self.chunks[number]
        cursor, stored = Cursor(self.data[offset : offset + size]), STORED[self.header.dtype]
        index = np.arange(number * CHUNK, min(number * CHUNK + CHUNK, self.header.count))
        if kind == "constant":
            return cursor.array(stored, 1).repeat(len(index))
        if kind == "raw":
            return cursor.array(stored, len(index))
        outliers, *huffman_fields = struct.unpack("<3H2B", cursor.take(8))
        exact, positions = cursor.array(stored, outliers), cursor.array("<u2", outliers)
        cursor.pad(4)
        blocks = -(-len(index) // BLOCK)
        if kind == "bitpack":
            residuals = bitpack_body(cursor, blocks)
        else:
            residuals = self.huffman_body(cursor, blocks, *huffman_fields)
        values = self.dequantize(self.codes(residuals, index), index, number)
        values[positions] = exact
        return values

    def huffman_body(self, cursor, blocks, escapes, length_base, length_bits, shifted):
        width = self.header.width
        shifts = fields(bits_of(cursor.take(16) if shifted else bytes(16)), blocks, 4)
        words = cursor.array("<i4", escapes)
        excess = np.zeros(blocks * BLOCK, np.int64)
        excess[words & 8191] = words >> 13
        low_bits = np.concatenate([packed_block(cursor, shift) for shift in shifts.tolist()])
        bits = bits_of(cursor.data[cursor.at :])
        at, symbols = blocks * length_bits, []
        for length in fields(bits, blocks, length_bits) + length_base:
            symbols += read_symbols(bits[at : at + length], self.code)
            at += length
        field = fields(bits_of(bytes(symbols)), blocks * BLOCK, width)
        scale = 2 ** shifts.repeat(BLOCK)
        return self.header.origin + low_bits + (field - self.header.bias + excess * 2**width) * scale

    def codes(self, residuals, index):
        header, residuals = self.header, residuals[: len(index)]
        if header.predictor == 4:
            residuals = residuals + self.centres[index // header.centre_inner % header.centre_count]
        elif header.predictor:
            left, up, lag = header.predictor in (1, 3), header.predictor in (2, 3), header.lag
            codes = [0] * (lag + 1)
            for residual in residuals.tolist():
                guess = left * codes[-1] + up * codes[-lag] - left * up * codes[-lag - 1]
                codes.append((residual + guess) % 2**32)
            residuals = np.array(codes[lag + 1 :])
        return (residuals + 2**31) % 2**32 - 2**31

    @np.errstate(all="ignore")
    def dequantize(self, code, index, chunk):
        header, real = self.header, self.steps.dtype.type
        if header.mode == 6:
            return code.astype(STORED[header.dtype])
        step = self.steps[index // header.step_inner % header.step_count]
        u = group_dither(header.seed, index) if header.dither else pair_dither(header.seed, chunk, len(code))
        u = u.astype(real)
        if header.mode == 0:
            value = code.astype(real) * step
        elif header.mode == 2:
            value = (code.astype(real) - u) * step
        elif header.mode == 3:
            value = np.where(code == 0, real(0), (code.astype(real) - (code > 0) - u) * step)
        else:
            level = abs(code.astype(real)) - real(0.5 if header.mode == 1 else 1)
            size = np.maximum(np.maximum(level * step, step * real(2**-30)), real(TINY[header.dtype]))
            value = np.where(code == 0, real(0), np.where(code < 0, -size, size))
        if header.dtype == 2:
            upper, lower = np.divmod(value.view("<u4"), 2**16)
            return (upper + ((lower > 0x8000) | (lower == 0x8000) & (upper % 2 == 1))).astype("<u2")
        return (value.astype(np.float16) if header.dtype == 1 else value).view(STORED[header.dtype])


def arranged(values, shape, order):
    return values.reshape([shape[dim] for dim in order]).transpose(np.argsort(order))


ByteForm = namedtuple("ByteForm", "shape strides order stream fills runs")


def split_byte_form(data):
    assert data[:4] == b"\x89CMT" and data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))
    cursor = Cursor(data, 4)
    version, rank = cursor.number(2), cursor.number(2)
    shape, strides, order = (cursor.array(dtype, rank).tolist() for dtype in ("<u8", "<u8", "u1"))
    cursor.pad(8)
    fills = cursor.array("<u8", cursor.array("<u4", 2).tolist()[1]) if version > 1 else []
    stream, *runs = (cursor.take(Cursor(data, cursor.at).number(8)) for _ in range(1 + len(fills)))
    assert cursor.at == len(data) - 4
    return ByteForm(shape, strides, order, stream, fills, runs)


def decode(data):
    form = split_byte_form(data)
    stream = Stream(form.stream)
    values = stream.values()
    if stream.header.dtype == 5:
        turned = values ^ 0x8000
        values = turned >> 1 | turned << 15
    for fill, runs in zip(form.fills, form.runs, strict=True):
        edges = np.sort(Stream(runs).values().cumsum().view("<i8"))
        values[np.searchsorted(edges, np.arange(len(values)), "right") % 2 == 1] = fill.astype(values.dtype)
    return arranged(values, form.shape, form.order)


Exact = namedtuple("Exact", "dtype values")
VALUE_BYTES = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
        "float4_e2m1fn_x2",
        2: "uint16 int16 float16 bfloat16",
        4: "uint32 int32 float32 complex32",
        8: "uint64 int64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}


def read_item(cursor, tensors):
    tag = cursor.number(1)
    if tag <= 2:
        return [None, False, True][tag]
    if tag == 3:
        return int.from_bytes(cursor.run(), "little", signed=True)
    if tag == 4:
        return struct.unpack("<d", cursor.take(8))[0]
    if tag <= 6:
        return cursor.run().decode("utf-8", "surrogatepass") if tag == 5 else cursor.run()
    if tag <= 8:
        return (list if tag == 7 else tuple)(read_item(cursor, tensors) for _ in range(cursor.number(8)))
    if tag <= 10:
        pairs = [(read_item(cursor, tensors), read_item(cursor, tensors)) for _ in range(cursor.number(8))]
        mapping = dict(pairs) if tag == 9 else OrderedDict(pairs)
        if tag == 10:
            mapping._metadata = read_item(cursor, tensors)
        return mapping
    if tag == 15:
        return Counter(
            {read_item(cursor, tensors): read_item(cursor, tensors) for _ in range(cursor.number(8))}
        )
    if tag in (16, 17):
        return (set if tag == 16 else tuple)(read_item(cursor, tensors) for _ in range(cursor.number(8)))
    if tag == 22:
        pairs = [(read_item(cursor, tensors), read_item(cursor, tensors)) for _ in range(cursor.number(8))]
        vars(namespace := Namespace()).update(pairs)
        return namespace
    if tag >= 23:
        return Path(cursor.run().decode("utf-8", "surrogatepass")) if tag == 23 else cursor.run()
    if tag >= 18:
        run = cursor.run()
        return (
            bytearray(run)
            if tag == 18
            else complex(*struct.unpack("<2d", run))
            if tag == 19
            else run.decode()
        )
    if tag == 14:
        return tensors[cursor.number(8)]
    if tag == 13:
        tensors.append(decode(cursor.run()))
    else:
        name, rank = cursor.run().decode(), cursor.number(1)
        shape, order = cursor.array("<u8", rank).tolist(), cursor.array("u1", rank).tolist()
        values = cursor.array(name if tag == 12 else f"V{VALUE_BYTES[name]}", prod(shape))
        tensors.append(Exact(name, arranged(values, shape, order)))
    return tensors[-1]


def read_cmz(data):
    """The notes and the data, with compressed tensors decoded."""
    assert data[:16] in [b"\x89CMZ" + struct.pack("<HHQ", version, 0, len(data)) for version in (1, 2, 3)]
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[16:-4]))
    cursor, tensors = Cursor(data, 16), []
    result = read_item(cursor, tensors), read_item(cursor, tensors)
    assert cursor.at == len(data) - 4
    return result
