"""The one table of rules, for eager and compiled code. docs/internals/method.md gives its reasons."""

from dataclasses import replace
from typing import Any, NamedTuple

from comet.codec.recipe import Mode
from comet.codec.statistics import Known
from comet.rules.reasons import Reason
from comet.rules.requirements import (
    Attention,
    Deviation,
    Exact,
    Feed,
    Gate,
    Integers,
    Mask,
    Requirement,
    Shape,
    Statistic,
    Transform,
    Values,
)


class Rule(NamedTuple):
    """Of the rows for one op and slot, the first whose condition holds applies."""

    ops: str  # autograd's nodes without "Backward", so that Mul0 is MulBackward0
    slots: str  # the names after `_saved_`, or * for all that have no row
    requirement: Requirement
    arguments: str = ""  # of the op, for `when` or for `_completed` in lookup.py; a|b is either name
    when: tuple[object, ...] = ()  # an argument or a field of RuleContext, and the values that it may have
    partner: int | None = None  # the tensor input that may be a parameter
    compiled: str = ""  # each op.argument of a compiled backward graph that reads a tensor in this way


WEIGHT = Exact(Reason.WEIGHT)
SMOOTH = Values(0.08, 0.6, reach=1.0)
_KINKED = replace(SMOOTH, mode=Mode.STOCHASTIC_SIGN)  # smooth on each side of zero
COMPARES = Exact(Reason.COMPARES)
SINGULAR = Exact(Reason.SINGULAR)

# Keeping the sign keeps any gate, and sends small values close to zero, where a formula with a pole there
# fails the measurement plainly instead of once in a thousand steps.
UNKNOWN = Values(0.1, 0.1, mode=Mode.STOCHASTIC_SIGN, known=False)

# An error that ends in one parameter's gradient is paid once. One that enters the gradient of an
# activation is paid by every layer before it, and those of all layers add up.
INPUT = Values(0.35, 4.0, mode=Mode.DITHER_ZEROS, terminal=True, linear=True)
FACTOR = Values(0.07, 2.0, mode=Mode.DITHER_ZEROS, linear=True)
_ELEMENTWISE = replace(FACTOR, start=0.1)  # no sum follows in which the values could cancel
_CONSTANT = ("needs_grad", False)

# Unless they are attention's weights, even the smallest probabilities keep their relative precision.
_ATTENTION_WEIGHTS = Values(
    0.25, 2.0, (Statistic("attention weights"),), mode=Mode.STOCHASTIC_SIGN, renormalise=True
)
_SOFTMAX = Values(
    0.1, 0.7, reach=1.0, transform=Transform.LOGARITHM, renormalise=True, if_safe=_ATTENTION_WEIGHTS
)

# Against soft targets the gradient is a small difference, and needs a much finer step than against labels.
_LABELLED = Values(
    2**-8, 2**-7, (Statistic("class labels"),), mode=Mode.STOCHASTIC_SIGN, transform=Transform.PROBABILITIES
)
_LOG_SOFTMAX = replace(_LABELLED, start=2**-13, scales=(Statistic("soft targets"),), if_safe=_LABELLED)


def _operand(ops: str, slot: str, feed: Feed, partner: int, otherwise: Rule | None = None) -> list[Rule]:
    """The rows for an operand of a product, whose other operand may be a parameter."""
    factor = _ELEMENTWISE if feed == "mul" else FACTOR
    first = Rule(ops, slot, replace(INPUT, feed=feed), when=("feeds_parameter", True), partner=partner)
    return [first, *([otherwise] if otherwise else []), Rule(ops, slot, factor)]


def _factor(slot: str, partner: int) -> list[Rule]:
    """A constant may be dropout's mask, or a loss's targets, from which the gradient differs little."""
    constant = Rule("Mul0", slot, replace(FACTOR, start=0.015), when=_CONSTANT)
    return [
        Rule("Mul0", slot, Mask(), when=("is_mask", True)),
        *_operand("Mul0", slot, "mul", partner, constant),
    ]


def _norm(
    ops: str, deviation: Deviation, arguments: str, when: tuple[object, ...] = (), op: str = ""
) -> Rule:
    """A norm multiplies an error by 1/σ, so its bound is a multiple of each channel's or row's own σ."""
    requirement = Values(0.25, 2.5, (replace(deviation, of_norm=True),), feed="norm")
    return Rule(
        ops, "input", requirement, arguments, when, 1, " ".join(f"{name}.input" for name in op.split())
    )


# The caps also bound the noise of q's and k's gradients, which v's would hide in a joint projection.
ATTENTION = {
    "query": Values(0.15, 0.5, (Attention(0),)),
    "key": Values(0.15, 0.5, (Attention(1),)),
    "value": Values(0.04, 0.3, (Attention(2),)),
    "output": Values(0.04, 0.3, (Attention(2),)),
}


def _attention(ops: str, compiled: str = "", **layout: Any) -> list[Rule]:
    return [
        Rule(
            ops,
            slot,
            replace(values, scales=(replace(values.scales[0], **layout),)),
            "scale",
            compiled=" ".join(f"{op}_backward.{slot.removesuffix('put')}" for op in compiled.split()),
        )
        for slot, values in ATTENTION.items()
    ] + [Rule(ops, "*", Exact(Reason.ATTENTION_STATISTIC))]


CONVOLUTIONS = "Convolution0 Convolution1 ConvolutionOverrideable0"
_SWITCHED = "NativeBatchNorm0 CudnnBatchNorm0 MiopenBatchNorm0 NativeBatchNormLegit0"
_TRAINING = f"{_SWITCHED} NativeBatchNormLegit1 BatchNormWithUpdate0"
_FROZEN = "NativeBatchNormLegitNoTraining0 BatchNormNoUpdate0"
BATCH_NORMS = f"{_TRAINING} {_FROZEN}"
FUSED_ATTENTION = (
    "ScaledDotProductFlashAttentionForCpu0 ScaledDotProductFlashAttention0 "
    "ScaledDotProductCudnnAttention0 ScaledDotProductEfficientAttention0"
)
_RUNNING = Deviation("batch", known=Known.VARIANCE, operands=("running_var", "running_mean"))
_SAVED = Deviation("batch", known=Known.INVERSE, operands=("result2", "result1"))
_ROW_SCALE = (Deviation("row"),)

ROWS: tuple[Rule, ...] = (
    *_operand(CONVOLUTIONS, "input", "convolution", partner=1),
    Rule(CONVOLUTIONS, "weight", WEIGHT),
    *_operand("Mm0", "self", "matmul", partner=1),
    *_operand("Addmm0", "mat1", "matmul", partner=2),
    # A constant on the right is a frozen weight that was cast, unpacked or merged on the way.
    Rule("Mm0 Addmm0", "mat2", WEIGHT, when=_CONSTANT),
    *_operand("Mm0", "mat2", "matmul", partner=0),
    *_operand("Addmm0", "mat2", "matmul", partner=1),
    Rule("Bmm0", "self mat2", FACTOR, compiled="bmm.self bmm.mat2"),
    Rule("Baddbmm0", "batch1 batch2", FACTOR),
    Rule("GroupedMm0", "self", FACTOR),
    *_factor("self", partner=1),
    *_factor("other", partner=0),
    # A compiled product has this row, since those of Mul0 ask what only an eager node can tell.
    Rule("Addcmul0", "tensor1 tensor2", FACTOR, compiled="mul.self mul.other"),
    _norm(_SWITCHED, _RUNNING, "eps|epsilon training", when=("training", False)),
    _norm(_FROZEN, _RUNNING, "eps"),
    _norm(
        _TRAINING,
        _SAVED,
        "eps|epsilon",
        op="native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward",
    ),
    _norm("NativeGroupNorm0", replace(_SAVED, over="plane"), "group", op="native_group_norm_backward"),
    _norm(
        "NativeLayerNorm0",
        replace(_SAVED, over="normalized"),
        "normalized_shape",
        op="native_layer_norm_backward",
    ),
    _norm("FusedRmsNorm0", replace(_SAVED, over="normalized", operands=("result1",)), "normalized_shape"),
    Rule(
        f"{BATCH_NORMS} NativeGroupNorm0 NativeLayerNorm0 FusedRmsNorm0",
        "*",
        Exact(Reason.NORM_STATISTIC),
    ),
    # Whole powers occur in norms and in GELU where those are written out.
    Rule("Pow0", "self", Values(0.1, 1.0, _ROW_SCALE), "exponent", when=("exponent", 2)),
    Rule("Pow0", "self", Values(0.1, 0.4, _ROW_SCALE), "exponent", when=("exponent", 3, 4)),
    Rule("Pow0", "self", SINGULAR),
    Rule("Relu0", "result", Gate((0,), zero_or_positive=True)),
    Rule("LeakyRelu0 Abs0", "self", Gate((0,))),
    Rule("LeakyRelu1", "result", Gate((0,))),
    Rule("Threshold0 Threshold1", "self", Gate(), "threshold", compiled="threshold_backward.self"),
    Rule("Hardtanh0", "self", Gate(), "min_val max_val", compiled="hardtanh_backward.self"),
    Rule("Clamp1", "self", Gate(), "min max"),
    Rule("ClampMin0", "self", Gate(), "min"),
    Rule("ClampMax0", "self", Gate(), "max"),
    Rule("Hardsigmoid0", "self", Gate((-3, 3))),
    Rule("MaxPool2DWithIndices0", "result1", Integers(), "kernel_size stride padding dilation"),
    Rule("NativeDropout0 FusedDropout0", "result1", Integers()),
    Rule(
        "MaxPool2DWithIndices0 MaxPool3DWithIndices0 AdaptiveMaxPool2D0 AdaptiveMaxPool3D0 AvgPool2D0 "
        "AvgPool3D0 AdaptiveAvgPool2D0 AdaptiveAvgPool3D0 FractionalMaxPool2D0 FractionalMaxPool3D0 Gather0 "
        "MaskedSelect0 ReflectionPad1D0 ReflectionPad2D0 ReflectionPad3D0 ReplicationPad1D0 "
        "ReplicationPad2D0 ReplicationPad3D0 NllLoss0 NllLoss2D0",
        "self",
        Shape(),
        compiled="max_pool2d_with_indices_backward.self avg_pool2d_backward.self "
        "_adaptive_avg_pool2d_backward.self",
    ),
    Rule("Softmax0 SafeSoftmax0", "result", _SOFTMAX, "dim"),
    Rule("LogSoftmax0", "result", _LOG_SOFTMAX, "dim"),
    *_attention(
        FUSED_ATTENTION,
        "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
        "higher_order::flex_attention",
    ),
    *_attention("FlashAttention0 EfficientAttention0", tokens=-3),
    *_attention("CudnnAttention0", is_either=True),
    Rule("Tanh0", "result", Values(0.06, 0.4, reach=1.0, transform=Transform.ATANH)),
    Rule("Sigmoid0", "result", Values(0.06, 0.4, reach=2.0, transform=Transform.LOGIT)),
    Rule("Gelu0 Silu0 Mish0 Glu0", "self", SMOOTH, compiled="gelu_backward.self silu_backward.self"),
    Rule("Hardswish0", "self", replace(SMOOTH, kinks=(-3, 3))),
    Rule("Softplus0", "self", SMOOTH, "beta threshold"),
    Rule("Elu0 PreluKernel0", "self", _KINKED),
    Rule("Elu1", "result", _KINKED),
    Rule("Celu0", "self", _KINKED, "alpha"),
    Rule("Celu1", "result", _KINKED, "alpha"),
    Rule(
        "Div0 Div2 Reciprocal0 Log0 Log20 Log100 Log1P0 Sqrt0 Rsqrt0 Exp0 Logit0 Xlogy0 Pow1 Pow2 Prod0 "
        "Prod1 Cumprod0 Logsumexp0 LinalgVectorNorm0 Norm0 Norm1 Std0",
        "*",
        SINGULAR,
    ),
    Rule(
        "Amax0 Amin0 Max1 Min1 Maximum0 Minimum0 Median0 Clamp0 ClampMin1 ClampMax1 ScatterReduce0 "
        "Fmax0 Fmin0 Hardshrink0 Softshrink0",
        "*",
        COMPARES,
    ),
    Rule(
        "CtcLoss0 CtcLoss1 CudnnCtcLoss0 CudnnCtcLoss1 BinaryCrossEntropy0 BinaryCrossEntropyWithLogits0 "
        "MseLoss0 SmoothL1Loss0 HuberLoss0",
        "*",
        Exact(Reason.LOSS),
    ),
)

# The starts of the names of nodes, which have this requirement unless a row applies. torch keeps adding such
# ops, and a probe would see the conditioning of one batch only.
LINEAR_ALGEBRA_OPS = "Linalg", "Cholesky", "TriangularSolve", "Ormqr"
LINEAR_ALGEBRA = Exact(Reason.LINEAR_ALGEBRA)

CHECKPOINT_INPUT = "checkpoint", "input"
NORM_IN_PARTS = "compiled", "norm"
UNPROBED_NORM = 0.1  # the start of a norm in compiled code or a custom Function, which has no closed form

# These consumers are no autograd nodes, so their names stand as they are.
OTHER_ROWS: tuple[Rule, ...] = (
    Rule(*CHECKPOINT_INPUT, Exact(Reason.CONSTANT_INPUT), when=_CONSTANT),
    # The region is computed again from its input, through gates that any error can flip.
    Rule(*CHECKPOINT_INPUT, Values(2**-7, 2**-7, (Deviation("batch or row"),), mode=Mode.DITHER_ZEROS)),
    # A norm that the compiler has taken apart reads its input as a square does.
    Rule(*NORM_IN_PARTS, Values(UNPROBED_NORM, 1.0, (Deviation("given", of_norm=True),)), "dims signed_only"),
)

# Autograd hides the node of an op that changes a view in place, as after instance norm or a linear layer.
# Each of these functions of torch.nn.functional saves one tensor, so the caller tells the consumer. That
# gives no arguments, so their rules must read none.
IN_PLACE = {
    "relu": ("ReluBackward0", "result"),
    "leaky_relu": ("LeakyReluBackward1", "result"),
    "elu": ("EluBackward1", "result"),
    **{name: (f"{name.title()}Backward0", "self") for name in ("silu", "mish", "hardswish")},
}

# These get their tensors back with the same gaps. A GPU's kernels demand aligned rows, which the gaps may be
# there to give. A checkpointed region must run the same ops again, and torch chooses some by the strides.
PADDED = {
    CHECKPOINT_INPUT,
    ("ScaledDotProductEfficientAttentionBackward0", "attn_bias"),
    ("ScaledDotProductCudnnAttentionBackward0", "attn_bias"),
    ("CudnnAttentionBackward0", "attn_bias"),
    ("EfficientAttentionBackward0", "bias"),
    ("GroupedMmBackward0", "self"),
}


def node_name(op: str) -> str:
    return f"{op[:-1]}Backward{op[-1]}"


def consumer_name(node: str, slot: str) -> str:
    """As reports give it, such as Mul.self."""
    return f"{node.removesuffix('0').removesuffix('Backward').replace('Backward', '')}.{slot}"
