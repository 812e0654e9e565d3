"""Kinds of autograd's nodes, for the searches that look beyond a tensor's own consumer."""

from comet.rules.table import CONVOLUTIONS, node_name


def _nodes(ops: str) -> frozenset[str]:
    return frozenset(map(node_name, ops.split()))


SAFE_BEFORE = {
    "BmmBackward0": ("SoftmaxBackward0", "SafeSoftmaxBackward0"),
    "NllLossBackward0": ("LogSoftmaxBackward0",),
    "NllLoss2DBackward0": ("LogSoftmaxBackward0",),
}
"""Each op here gives the ops before it their `if_safe`. A softmax that feeds a matmul can round its small
probabilities coarsely. One that feeds a logarithm cannot, since its gradient is then divided by them.
"""

REARRANGING = _nodes(
    "T0 Transpose0 Permute0 View0 UnsafeView0 ReshapeAlias0 Unsqueeze0 Squeeze0 Squeeze1 Squeeze2 Expand0 "
    "ToCopy0 Clone0 Slice0 Split0 SplitWithSizes0"
)
"""Views, casts and copies."""

MASKING = _nodes("Mul0 NativeDropout0 MaskedFill0")
"""The ops by which dropout or a mask may be applied to attention's weights."""

MATRIX_PRODUCTS = _nodes(f"Mm0 Addmm0 Bmm0 Baddbmm0 Addbmm0 Mv0 Addmv0 GroupedMm0 {CONVOLUTIONS}")
"""The ops that sum a weight's gradient over the batch."""

PRODUCTS = frozenset(["mm", "addmm", "bmm", "convolution", "_grouped_mm", "_scaled_mm"])
"""Of ATen's ops, these and fused attention give results that are like a layer's input. Others may give masks,
or values whose sign or relative precision matters.
"""

SELECTING = _nodes(
    "Index0 IndexSelect0 IndexAdd0 IndexCopy0 IndexPut0 IndexPutImpl0 MaskedSelect0 Take0 MaskedScatter0 "
    "Gather0 Scatter0 Scatter1 ScatterAdd0 Topk0 Sort0 Sort1 Kthvalue0 Embedding0 GroupedMm0"
)
"""The ops whose indices may have come from comparing values, as a router's do."""

LOGARITHMS = _nodes("Log0 Log20 Log100 Xlogy0")
"""Their gradient is divided by their input."""

MIXING = REARRANGING | MASKING | SELECTING | _nodes("Bmm0 Add0 Cat0 Select0 Clamp1 ClampMin0 Sum1 Mean1")
"""The ops through which a softmax's small probabilities may reach a logarithm."""
