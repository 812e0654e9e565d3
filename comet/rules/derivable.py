"""The ops whose output need not be stored, since it follows from what they have saved anyway."""

from typing import Literal, NamedTuple

from comet.rules.table import BATCH_NORMS, FUSED_ATTENTION, consumer_name, node_name

EDGE = "-"
"""An operand that the op does not save. It must be another op's save, or the output of a row here."""

PARAMETER = "parameter"
"""An operand that the op does not save, and that must be a trained parameter."""


class Derivable(NamedTuple):
    ops: str  # autograd's nodes, as in the table of rules
    function: str  # in capture/graph/operations.py, or else a method of Tensor or in torch.nn.functional
    operands: str = EDGE  # their slots, in the order of the op's inputs; an empty slot counts as EDGE
    arguments: str = ""  # keywords; shape, size and dtype are the output's, and the node has any other
    kind: Literal["linear", "curved", "clamp", "row norm", "channel norm"] = "linear"
    in_place: bool = False  # the op has such a form, which raises its output's version


def _activation(ops: str, function: str, arguments: str = "", in_place: bool = True) -> Derivable:
    return Derivable(ops, function, "self", arguments, "curved", in_place)


_ROWS = (
    Derivable("ToCopy0", "to", arguments="dtype"),
    Derivable(
        "View0 UnsafeView0 ReshapeAlias0 Unsqueeze0 Squeeze0 Squeeze1 Squeeze2", "reshape", arguments="shape"
    ),
    Derivable("Expand0", "expand", arguments="size"),
    Derivable("Transpose0", "transpose", arguments="dim0 dim1"),
    Derivable("Permute0", "permute", arguments="dims"),
    Derivable("T0", "t"),
    Derivable("Neg0", "neg"),
    Derivable("Mul0", "mul", "self other"),
    Derivable("Div0", "div", "self other"),
    Derivable("Add0", "add", f"{EDGE} {PARAMETER}", "alpha"),
    Derivable("NativeDropout0", "masked", f"{EDGE} result1", "p"),
    _activation("Gelu0", "gelu", "approximate", in_place=False),
    _activation("Silu0", "silu"),
    _activation("Mish0", "mish"),
    _activation("Hardswish0", "hardswish"),
    _activation("Softplus0", "softplus", "beta threshold", in_place=False),
    _activation("Elu0", "scaled_elu", "alpha scale input_scale", in_place=False),
    _activation("Celu0", "celu", "alpha", in_place=False),
    Derivable("PreluKernel0", "sloped", "self weight", kind="curved"),
    _activation("Glu0", "glu", "dim", in_place=False),
    _activation("Pow0", "pow", "exponent", in_place=False),
    # A clamp's own save gives only its gate, so its values come from the ops before it.
    Derivable("Hardtanh0", "gated", f"{EDGE} self", "min_val max_val", "clamp", in_place=True),
    Derivable("NativeLayerNorm0", "row_norm", "input result2 weight result1 bias", kind="row norm"),
    Derivable("FusedRmsNorm0", "row_norm", "input result1 weight", kind="row norm"),
    Derivable(f"{BATCH_NORMS} NativeGroupNorm0", "along_lines", "input", kind="channel norm"),
)

# What the kernels of rules/kernels.py return. Their operands are the words there, and an argument is an
# attribute of the context, which may be missing.
KERNEL_OUTPUTS = {
    row.ops: row
    for row in (
        Derivable("RMS norm", "fused_norm", "norm inverse scale", "offset GEMMA", "row norm"),
        Derivable("layer norm", "fused_norm", "norm inverse scale mean shift", kind="row norm"),
        Derivable("SwiGLU", "swiglu", "smooth linear", "gate_multiplier down_multiplier", "curved"),
        Derivable("GeGLU", "geglu", "smooth linear", kind="curved"),
    )
}

_NODES = {node_name(op): row for row in _ROWS for op in row.ops.split()}
DERIVABLE = _NODES | KERNEL_OUTPUTS

OF_THE_OUTPUT = "shape", "size", "dtype"
NODE_ARGUMENTS = tuple(
    (op, name) for op, row in _NODES.items() for name in row.arguments.split() if name not in OF_THE_OUTPUT
)
"""Each node with each argument that is read from it."""

_OUTPUTS = {f"{op}.result" for op in ("Softmax", "SafeSoftmax", "Sigmoid", "Tanh")} | {
    consumer_name(node_name(op), "output") for op in FUSED_ATTENTION.split()
}
AWAITING = (
    frozenset(
        consumer_name(op, slot)
        for op, row in _NODES.items()
        for slot in row.operands.split()
        if row.kind != "channel norm" and slot not in (EDGE, PARAMETER)
    )
    | _OUTPUTS
)
"""The consumers whose tensor may be the source of a save that is still to come. The output of a batch or
group norm is saved at once, if at all.
"""
