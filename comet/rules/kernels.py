"""The rules for custom autograd Functions: the words of `rules=`, and a table of other libraries' kernels.

Each row was read from its library's source. None of them is imported: a Function is known by its name.
"""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from math import prod
from typing import NamedTuple

from comet.rules.reasons import Reason
from comet.rules.requirements import Attention, Deviation, Exact, Requirement, Values
from comet.rules.table import ATTENTION, FACTOR, INPUT, SMOOTH, UNKNOWN, UNPROBED_NORM, WEIGHT

_ATTENTION_WORDS = dict(zip(("query", "key", "value", "attended"), ATTENTION.values(), strict=True))


def _norm(over: str) -> Values:
    return Values(UNPROBED_NORM, 1.0, (Deviation(over, of_norm=True),))  # type: ignore[arg-type]


WORDS: dict[str, Requirement] = {
    "linear": FACTOR,
    "smooth": SMOOTH,
    "exact": Exact(Reason.DECLARED),
    "input": INPUT,
    "norm": _norm("row"),
    **_ATTENTION_WORDS,
}
"""How a user can say that a Function's backward reads a tensor. docs/reference.md explains them."""

_STATISTIC = Exact(Reason.NORM_STATISTIC)
_ALL_WORDS: dict[str, Requirement] = {
    **WORDS,
    "channels": _norm("batch"),  # a batch norm's input
    "probed": UNKNOWN,
    "kept": Exact(Reason.KERNEL),
    "weight": WEIGHT,
    "none": Exact(Reason.KERNEL),  # the row holds only if nothing is saved there
    **dict.fromkeys(["scale", "shift", "mean", "inverse"], _STATISTIC),  # of a norm; the last is 1/σ
}
MORE = "..."
"""A last word that stands for any number of tensors that are kept."""


class Kernel(NamedTuple):
    """Of the rows for one Function, the first that fits what it has saved applies."""

    names: str  # patterns of module.Class
    saves: str  # a word for each argument of save_for_backward
    output: str = ""  # the row of rules/derivable.py that gives its first result
    tokens: int | None = None  # attention's dimension of them. None may be either of -2 and -3
    is_repeatable: bool = True  # its backward has no side effects, so a probe may run it on copies
    writes: bool = False  # into what it has saved, in backward
    is_linear: bool = False  # a layer whose second argument is its weight, which has a closed form
    when: str = ""  # an attribute of the context that must be true


def _liger(*names: str) -> str:
    return " ".join(
        f"liger_kernel.*Liger{name}{backend}Function" for name in names for backend in ("", "Cu*")
    )


def _unsloth(name: str) -> str:
    return f"unsloth.kernels.*.{name}"


_FLASH = "*flash_attn_interface.FlashAttn*Func"  # versions 2 and 3, under whatever name they are loaded
_FLASH_4 = "*cute.interface.FlashAttn*Func"
_VARLEN = "torch._library.autograd.GeneratedBackwardFor_torch_attn__varlen_attn_default"
_LOSSES = " ".join(
    [
        _liger("CrossEntropy", "FusedLinear*", "JSD", "KLDivLoss", "TVDLoss"),
        "liger_kernel.chunked_loss.* unsloth_zoo.fused_losses.*",
        _unsloth("Fast_CrossEntropyLoss"),
        "trl.*.*LogProb*Function trl.*.ChunkedDivergenceFunction",
    ]
)

KERNELS = (
    Kernel(f"{_FLASH} {_FLASH_4}", "query key value attended ...", tokens=-3),
    Kernel(_FLASH_4, "query key value none attended kept none none none ...", tokens=-3),
    Kernel(_VARLEN, "query key value kept kept attended ...", tokens=-3),
    Kernel("torch.*.flex_attention.FlexAttentionAutogradOp", "query key value attended ...", tokens=-2),
    Kernel(_liger("RMSNorm", "FusedAddRMSNorm"), "norm scale inverse", "RMS norm"),
    Kernel(_liger("RMSNorm"), "norm inverse", "RMS norm"),
    Kernel(_liger("LayerNorm"), "norm scale shift mean inverse", "layer norm"),
    Kernel(_liger("SiLUMul"), "smooth linear", "SwiGLU", writes=True),
    Kernel(_liger("GELUMul"), "smooth linear", "GeGLU", writes=True),
    Kernel(_liger("Rope", "StridedRope", "Qwen2VLMRope"), "kept kept"),
    # It then saves its output, and divides that by its scale, which only a probe can judge.
    Kernel(_unsloth("Fast_RMS_Layernorm"), "probed scale inverse", when="FROM_Y"),
    Kernel(_unsloth("Fast_RMS_Layernorm"), "norm scale inverse", "RMS norm"),
    Kernel(_unsloth("Fast_Layernorm"), "norm scale kept inverse mean"),  # without a shift, it saves the scale
    Kernel(_unsloth("LoRA_MLP"), f"{'weight ' * 6}input smooth linear ...", writes=True),
    Kernel(_unsloth("LoRA_QKV"), f"input {'weight ' * 6}...", writes=True),
    Kernel(_unsloth("LoRA_W"), "weight weight input ..."),
    Kernel("deepspeed.*._FusedRMSNorm", "norm scale inverse", "RMS norm"),
    Kernel("deepspeed.*._SwiGLUFn", "smooth linear", "SwiGLU"),
    # These may gather a weight, or reduce over ranks, in backward.
    Kernel(
        "deepspeed.*.LinearFunctionForZeroStage3", "input weight weight", is_repeatable=False, is_linear=True
    ),
    Kernel(
        "torchao.float8.*.matmul_with_hp_or_float8_args", "input weight", is_repeatable=False, is_linear=True
    ),
    Kernel("torch.nn.modules._functions.SyncBatchNorm", "channels kept kept kept kept", is_repeatable=False),
    Kernel(_LOSSES, MORE, is_repeatable=False),
)


_IDENTITIES = (
    "torch.distributed.tensor.*._FromTorchTensor torch.distributed.tensor.*._ToTorchTensor "
    "deepspeed.*.PreBackwardFunctionForModule deepspeed.*.PostBackwardFunctionModule"
)


def _is_named(function: type, patterns: str) -> bool:
    return any(fnmatchcase(f"{function.__module__}.{function.__name__}", each) for each in patterns.split())


@lru_cache(maxsize=256)
def is_identity(function: type | None) -> bool:
    """Whether its result has the values that its argument has on this rank, so that a formula can skip it."""
    return function is not None and _is_named(function, _IDENTITIES)


@lru_cache(maxsize=256)
def kernels_of(function: type) -> tuple[Kernel, ...]:
    return tuple(row for row in KERNELS if _is_named(function, row.names))


class Saved(NamedTuple):
    shape: tuple[int, ...]
    is_activation: bool  # it has a floating-point dtype, and is no parameter


@lru_cache(maxsize=1024)
def words_for(saves: str, saved: tuple[Saved | None, ...]) -> tuple[str, ...] | None:
    """A word for each saved tensor, or None if they are not what a row's `saves` lead one to expect."""
    words = saves.split()
    if words[-1] == MORE:
        words[-1:] = ["kept"] * (len(saved) - len(words) + 1)
    if len(words) != len(saved):
        return None
    for word, each in zip(words, saved, strict=True):
        if isinstance(_ALL_WORDS[word], Values) and not (each and each.is_activation and each.shape):
            return None
        if word == "none" and each is not None:
            return None
    shapes = {word: each.shape for word, each in zip(words, saved, strict=True) if each is not None}
    return tuple(words) if _agree(shapes) else None


def _agree(shapes: dict[str, tuple[int, ...]]) -> bool:
    if "query" in shapes:
        q, k, v, attended = (shapes[word] for word in _ATTENTION_WORDS)
        return len(q) == len(k) > 2 and q[-1] == k[-1] and k[:-1] == v[:-1] and q[:-1] == attended[:-1]
    if "smooth" in shapes:
        return shapes["smooth"] == shapes["linear"]
    if (x := shapes.get("norm")) is None:
        return True
    sizes = {word: prod(shape) for word, shape in shapes.items()}
    # ZeRO-3 leaves a parameter no values between its uses.
    has_vectors = all(sizes.get(word, 0) in (0, x[-1]) for word in ("scale", "shift"))
    return has_vectors and sizes.get("inverse") == sizes.get("mean", prod(x[:-1])) == prod(x[:-1])


def check_attention(words: Sequence[str]) -> bool:
    """Each of attention's bounds is measured from the query, the key and the value together."""
    counts = [list(words).count(word) for word in _ATTENTION_WORDS]
    return not any(counts) or counts[:3] == [1, 1, 1]


@lru_cache(maxsize=1024)
def requirement_of(word: str, rank: int, kernel: Kernel | None, factor: float | None) -> Requirement:
    """Without a `kernel` the word is the user's. `factor` is that on attention's scores, if it is known."""
    if not isinstance(required := _ALL_WORDS[word], Values):
        return required
    if word == "input" and kernel is not None and kernel.is_linear:
        return replace(required, feed="matmul")
    if isinstance(scale := next(iter(required.scales), None), Attention):
        tokens = -2 if rank < 3 else kernel and kernel.tokens
        scale = replace(scale, tokens=tokens or -2, is_either=not tokens, factor=factor)
    elif isinstance(scale, Deviation):
        scale = replace(scale, dims=(0, *range(2, rank)) if scale.over == "batch" else (rank - 1,))
    return required if scale is None else replace(required, scales=(scale,))
