"""16-bit floats as integers that code well. The sign moves to the lowest bit, so that values of like size lie
together: the exponents are then Huffman-coded, and the random bits under them stay raw.
"""

import torch
from torch import Tensor

_TOP = -(2**15)


def to_integers(values: Tensor) -> Tensor:
    bits = values.view(torch.int16)
    return (bits << 1).bitwise_or_(bits < 0).bitwise_xor_(_TOP)


def restore(values: Tensor) -> None:
    """In place, for floats whose memory holds the integers."""
    integers = values.view(torch.int16).bitwise_xor_(_TOP)
    signs = integers << 15
    integers.bitwise_right_shift_(1).bitwise_and_(~_TOP).bitwise_or_(signs)
