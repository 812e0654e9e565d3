"""One table of rules: how each op's saved tensors may be stored.

A row names autograd nodes (without "Backward", so `Mul0` is MulBackward0), their slots (the names after
`_saved_`), and a need or a function that finds one. docs/method.md gives the reasons.
"""

from collections.abc import Callable

import torch
from torch.autograd.graph import Node

from comet.codec.recipe import DTYPE_CODES, FLOATS
from comet.codec.statistics import is_freed
from comet.saved import internals
from comet.saved.needs import Exact, Integers, Need, Shape
from comet.saved.reading import Reading
from comet.saved.rules import attention, compiled, lossless, norms, pointwise, products

Rule = Need | Callable[[Reading], Need]

_CONVOLUTIONS = "Convolution0 Convolution1 ConvolutionOverrideable0"
_BATCH_NORMS = (
    "NativeBatchNorm0 CudnnBatchNorm0 MiopenBatchNorm0 NativeBatchNormLegit0 NativeBatchNormLegit1 "
    "NativeBatchNormLegitNoTraining0 BatchNormWithUpdate0 BatchNormNoUpdate0"
)
_NORMS = f"{_BATCH_NORMS} NativeGroupNorm0 NativeLayerNorm0 FusedRmsNorm0"
_ATTENTIONS = (
    "ScaledDotProductFlashAttentionForCpu0 ScaledDotProductFlashAttention0 ScaledDotProductCudnnAttention0 "
    "ScaledDotProductEfficientAttention0 FlashAttention0 EfficientAttention0"
)
_SHAPE_READERS = (
    "MaxPool2DWithIndices0 MaxPool3DWithIndices0 AdaptiveMaxPool2D0 AdaptiveMaxPool3D0 AvgPool2D0 AvgPool3D0 "
    "AdaptiveAvgPool2D0 AdaptiveAvgPool3D0 FractionalMaxPool2D0 FractionalMaxPool3D0 Gather0 MaskedSelect0 "
    "ReflectionPad1D0 ReflectionPad2D0 ReflectionPad3D0 ReplicationPad1D0 ReplicationPad2D0 "
    "ReplicationPad3D0 NllLoss0 NllLoss2D0"
)
_SINGULAR = (
    "Div0 Div2 Reciprocal0 Log0 Log20 Log100 Log1P0 Sqrt0 Rsqrt0 Exp0 Logit0 Xlogy0 Pow1 Pow2 Prod0 Prod1 "
    "Cumprod0 Logsumexp0 LinalgVectorNorm0 Norm0 Norm1 Std0"
)
_COMPARING = "Amax0 Amin0 Max1 Min1 Maximum0 Minimum0 Median0 Clamp0 ClampMin1 ClampMax1 ScatterReduce0"
_LOSSES = (
    "CtcLoss0 CtcLoss1 CudnnCtcLoss0 CudnnCtcLoss1 BinaryCrossEntropy0 BinaryCrossEntropyWithLogits0 "
    "MseLoss0 SmoothL1Loss0 HuberLoss0"
)
_ALGEBRA = (
    "LinalgCholeskyEx0 LinalgInvEx0 LinalgSolveEx0 LinalgSolveTriangular0 LinalgEigh0 LinalgEig0 LinalgSvd0 "
    "LinalgQr0 LinalgDet0 LinalgSlogdet0 LinalgLuFactorEx0 LinalgPinv0 CholeskySolve0"
)

ROWS: tuple[tuple[str, str, Rule], ...] = (
    (_CONVOLUTIONS, "input", products.operand("convolution", partner=1)),
    (_CONVOLUTIONS, "weight", products.WEIGHT),
    ("Mm0", "self", products.operand("matmul", partner=1)),
    ("Mm0", "mat2", products.right_operand(partner=0)),
    ("Addmm0", "mat1", products.operand("matmul", partner=2)),
    ("Addmm0", "mat2", products.right_operand(partner=1)),
    ("Bmm0", "self mat2", products.FACTOR),
    ("Baddbmm0", "batch1 batch2", products.FACTOR),
    ("GroupedMm0", "self", products.FACTOR),
    ("Mul0", "self", products.factor(partner=1)),
    ("Mul0", "other", products.factor(partner=0)),
    ("Addcmul0", "tensor1 tensor2", products.FACTOR),
    (_BATCH_NORMS, "input", norms.batch_norm),
    ("NativeGroupNorm0", "input", norms.group_norm),
    ("NativeLayerNorm0", "input", norms.layer_norm("result2")),
    ("FusedRmsNorm0", "input", norms.layer_norm("result1")),
    (_NORMS, "*", Exact("a norm's statistics or weight")),
    ("Pow0", "self", norms.power),
    ("Relu0", "result", lossless.relu),
    ("LeakyRelu0 Abs0", "self", lossless.gate()),
    ("LeakyRelu1", "result", lossless.gate()),
    ("Threshold0 Threshold1", "self", lossless.gate("threshold")),
    ("Hardtanh0", "self", lossless.gate("min_val", "max_val")),
    ("Clamp1 ClampMin0 ClampMax0", "self", lossless.gate("min", "max")),
    ("Hardsigmoid0", "self", lossless.hard_sigmoid),
    ("MaxPool2DWithIndices0", "result1", lossless.pooling_indices),
    ("NativeDropout0 FusedDropout0", "result1", Integers()),
    (_SHAPE_READERS, "self", Shape()),
    ("Softmax0 SafeSoftmax0", "result", attention.softmax),
    ("LogSoftmax0", "result", attention.log_softmax),
    (_ATTENTIONS, "query key value output", attention.fused),
    (_ATTENTIONS, "*", Exact("attention's mask or logsumexp")),
    ("Tanh0", "result", pointwise.TANH),
    ("Sigmoid0", "result", pointwise.SIGMOID),
    ("Gelu0 Silu0 Mish0 Hardswish0 Glu0", "self", pointwise.SMOOTH),
    ("Softplus0", "self", pointwise.softplus),
    ("Elu0 PreluKernel0", "self", pointwise.KINKED),
    ("Elu1", "result", pointwise.KINKED),
    (_SINGULAR, "*", Exact("its gradient has no bound near zero, or spans many scales")),
    (_COMPARING, "*", Exact("its gradient compares values")),
    (_LOSSES, "*", Exact("a loss's gradient is a small difference")),
    (_ALGEBRA, "*", Exact("linear algebra may be ill-conditioned")),
)

RULES = {
    (f"{op[:-1]}Backward{op[-1]}", slot): rule
    for ops, slots, rule in ROWS
    for op in ops.split()
    for slot in slots.split()
}

CHECKPOINT_INPUT = norms.checkpoint_input

# A GPU's kernels demand aligned rows of these, which the gaps between the rows may be there to give.
_PADDED = {
    ("ScaledDotProductEfficientAttentionBackward0", "attn_bias"),
    ("ScaledDotProductCudnnAttentionBackward0", "attn_bias"),
    ("EfficientAttentionBackward0", "bias"),
    ("GroupedMmBackward0", "self"),
}


def needs_strides(node: Node, slot: str) -> bool:
    """Whether a view with gaps must come back with them. A custom Function may have noted its strides."""
    return (type(node).__name__, slot) in _PADDED or internals.function_of(node) is not None


def need_of(reading: Reading) -> Need:
    op, dtype = type(reading.node).__name__, reading.tensor.dtype
    rule = RULES.get((op, reading.slot))
    if is_freed(reading.tensor):
        return Exact("its memory was freed in place")
    if dtype in FLOATS:
        if (function := internals.function_of(reading.node)) and internals.is_compiled(function):
            return compiled.need(reading, function)
        rule = rule or RULES.get((op, "*"), pointwise.UNKNOWN)
    elif dtype not in DTYPE_CODES:
        return Exact(f"the codec does not take {dtype}")
    elif rule is not lossless.pooling_indices and not isinstance(rule, Integers):
        # Bytes without a rule are a library's workspace or packed weights, and would not shrink.
        return Exact("opaque bytes") if dtype in (torch.uint8, torch.int8) else Integers()
    return rule(reading) if callable(rule) else rule
