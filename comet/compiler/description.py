"""What a rewritten graph tells its ops. It travels in the graph as text, so the compiler's cache keeps it."""

import pickle
from functools import lru_cache
from typing import NamedTuple

from comet.capture.modules import ModulePath
from comet.planning.sites import Form
from comet.rules.requirements import Exact, Requirement


class GraphOptions(NamedTuple):
    """All of a compressor's options that the rewritten graph depends on."""

    derives: bool  # a tensor may be computed again from others that are lossy
    packs_exact: bool  # exact tensors go to the executor too, so that it can offload them. It costs a copy


class Packed(NamedTuple):
    """A saved tensor that goes to the executor."""

    requirement: Requirement
    modules: tuple[ModulePath, ...]  # whose backward ops read it; the first names its site
    is_new: bool  # the plain graph would have saved as much
    is_held: bool  # the graph also returns it
    attention: int  # a number for the op whose operands its scale is measured from, or -1
    layers: tuple[int, ...]  # those that it is the input of
    is_covered: bool  # nothing else reads its values


class Listed(NamedTuple):
    """A saved tensor that the report counts, and that stays as it is or is computed again."""

    form: Form
    exact: Exact | None  # why it stays as it is
    module: ModulePath
    itemsize: int
    rank: int
    sources: tuple[int, ...] = ()  # among the packed ones


class Convolution(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    groups: int


class Description(NamedTuple):
    packed: tuple[Packed, ...]
    listed: tuple[Listed, ...]
    layers: tuple[Convolution | None, ...]  # for each weight gradient; None for a linear layer's
    parameters: int  # that the graph trains
    is_inductor: bool
    side_effect: str  # an op of the backward graph that a probe must not run

    def text(self) -> str:
        return pickle.dumps(self).hex()


@lru_cache(maxsize=256)
def described_by(text: str) -> Description:
    """The text comes from compiled code, and is as trusted as that is."""
    description: Description = pickle.loads(bytes.fromhex(text))
    return description
