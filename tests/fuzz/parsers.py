"""Atheris's target: `from_bytes` and `load`. Checksums are mended, or no mutation would pass."""

import io
import sys

import atheris

with atheris.instrument_imports(include=["comet.codec", "comet.files"]):
    import comet
    from comet.files import reader, writer

from tests.format import reference
from tests.format.corpus import framed, sealed, unsigned

MOST_VALUES = 2**15


def byte_form(data):
    packed = comet.Compressed.from_bytes(data)
    assert packed.nbytes == len(data)
    if packed.shape.numel() <= MOST_VALUES:
        values = comet.decompress(packed)
        if values.numel():  # NumPy refuses some empty shapes that torch takes
            assert unsigned(values).tobytes() == reference.decode(data).tobytes()


def rewritten(data):
    file = io.BytesIO()
    writer.write(reader.read(io.BytesIO(data)), file)
    return file.getvalue()


def check(data):
    try:
        if data.startswith(b"\x89CMT"):
            return byte_form(sealed(data))
        once = rewritten(
            framed(data[16:-4], 1 + (data[4:5] != b"\1")) if data.startswith(b"\x89CMZ") else data
        )
    except comet.CorruptDataError:
        return None
    assert rewritten(once) == once
    return None


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
