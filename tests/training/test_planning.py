"""The rules and the passes, on traces that are written by hand."""

import dataclasses
import math

import pytest
import torch

from comet.codec.recipe import Mode
from comet.planning.derivation import derivation
from comet.planning.geometry import View
from comet.planning.passes import make_plan, schedule
from comet.planning.plan import Derive, How
from comet.planning.sites import Scope
from comet.planning.trace import END, Formula, Kind, Save, consumer
from comet.rules.lookup import RuleContext, requirement_for
from comet.rules.requirements import Exact, Gate, Integers
from comet.rules.table import NORM_IN_PARTS, OTHER_ROWS, ROWS
from comet.runtime.jobs import direct_job, job_for

MATRIX = View((64, 96), (96, 1), 0)


def read_by(op, slot, rank=2, **facts):
    context = RuleContext(f"{op}Backward0", slot, torch.float32, rank, **facts)
    return consumer(f"{op}.{slot}", torch.float32, requirement_for(context), False)


RELU, GELU, LOG = read_by("Relu", "result"), read_by("Gelu", "self"), read_by("Log", "self")
LAYER = read_by("Mm", "self", feeds_parameter=True)


def save(number, found, storage=None, last_use=END, view=MATRIX, **fields):
    storage = number if storage is None else storage
    return Save(number, Kind.ACTIVATION, (f"m{number}", 0), found, view, storage, last_use, **fields)


def parameter(number):
    return Save(number, Kind.PARAMETER)


def buffers_of(*trace):
    ((action,),) = schedule(trace).values()
    return action.buffers


def test_rules_are_pure_data():
    def leaves(value):
        if dataclasses.is_dataclass(value):
            value = dataclasses.astuple(value)
        return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple) else [value]

    assert not [
        leaf for leaf in leaves(ROWS + OTHER_ROWS) if callable(leaf) or isinstance(leaf, torch.Tensor)
    ]


def test_an_op_s_arguments_and_its_partner_choose_the_row():
    square, cube, root = (
        read_by("Pow", "self", arguments=(exponent,)).requirement for exponent in (2, 3, 0.5)
    )
    assert (square.cap, cube.cap, type(root)) == (1.0, 0.4, Exact)
    assert square.scales[0].dims == (1,)
    assert read_by("Clamp", "self").requirement == Exact("its gradient compares values")
    assert read_by("Hardtanh", "self", arguments=(-1, 6)).requirement == Gate((-1, 6))
    assert LAYER.requirement.terminal and not read_by("Mm", "self").requirement.terminal
    assert read_by("Mm", "mat2", needs_grad=False).requirement == Exact("a weight")


@pytest.mark.parametrize("op", ["FlashAttention", "EfficientAttention"])
def test_attention_that_only_a_gpu_runs_has_the_rules_of_the_cpu_s_with_tokens_before_heads(op):
    for slot in ("query", "key", "value", "output"):
        theirs, ours = (
            read_by(name, slot, 4, arguments=(0.5,)).requirement
            for name in (op, "ScaledDotProductFlashAttentionForCpu")
        )
        assert theirs == dataclasses.replace(ours, scales=(dataclasses.replace(ours.scales[0], tokens=-3),))


@pytest.mark.parametrize(
    ("op", "slot"),
    [
        ("FlashAttention", "softmax_logsumexp"),
        ("ScaledDotProductFlashAttentionForCpu", "logsumexp"),
        ("NativeLayerNorm", "result2"),
        ("CudnnBatchNorm", "result1"),
    ],
)
def test_no_probe_may_admit_a_statistic(op, slot):
    assert type(read_by(op, slot).requirement) is Exact


def test_products_and_norms_that_only_a_gpu_runs_have_rules():
    assert read_by("GroupedMm", "self").requirement == read_by("Bmm", "self").requirement
    (scale,) = read_by("FusedRmsNorm", "input", 3, arguments=((64,),)).requirement.scales
    assert (scale.dims, scale.operands) == ((2,), ("result1",))
    assert decide("FusedRmsNorm", [LAYER], [read_by("FusedRmsNorm", "input", arguments=((96,),))])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_bytes_are_left_alone_unless_they_are_dropout_s_mask(dtype):
    unknown, mask = (
        requirement_for(RuleContext(op, slot, dtype, 2))
        for op, slot in (("CudnnRnnBackward0", "result3"), ("FusedDropoutBackward0", "result1"))
    )
    assert (unknown, mask) == (Exact("opaque bytes"), Integers())


def test_aliases_share_one_buffer_which_is_encoded_at_their_last_use():
    trace = [
        save(0, RELU, last_use=3),
        save(1, LAYER, storage=0, last_use=3),
        parameter(2),
        save(3, LOG, last_use=None),
    ]
    plan = make_plan(trace)
    assert [len(step.actions) for step in plan.steps] == [0, 0, 0, 1, 0]
    (action,) = plan.steps[3].actions
    (buffer,) = action.buffers
    assert action.guard == ((0, RELU), (1, LAYER))
    assert (buffer.consumers, buffer.values.mode) == (("Mm.self", "Relu.result"), Mode.DITHER_ZEROS)
    assert [(restore.member, restore.how) for restore in buffer.restores] == [
        (1, How.DECODE),
        (0, How.NONZERO),
    ]


def test_the_strictest_consumer_decides():
    (buffer,) = buffers_of(save(0, LAYER), save(1, GELU, storage=0))
    assert (buffer.values.start, buffer.values.cap, buffer.values.terminal) == (0.08, 0.5, False)
    (buffer,) = buffers_of(save(0, LAYER), save(1, LOG, storage=0))
    assert (buffer.values, buffer.reason) == (None, LOG.requirement.reason)


def test_consumers_that_need_different_transforms_get_exact_values():
    (buffer,) = buffers_of(save(0, read_by("Tanh", "result")), save(1, GELU, storage=0))
    assert (buffer.values, buffer.reason) == (None, "its consumers need it in different forms")


@pytest.mark.parametrize("thresholds", [(-math.inf, math.inf), (0, 3e38)])
def test_a_gate_needs_thresholds_that_its_dtype_can_hold(thresholds):
    (buffer,) = buffers_of(save(0, read_by("Hardtanh", "self", arguments=thresholds)))
    assert buffer.reason == "a gate without a usable threshold"


@pytest.mark.parametrize(
    "consumers",
    [
        [read_by("Hardtanh", "self", arguments=(0, high)) for high in (1, 6)],
        [read_by("AvgPool2D", "self")],
    ],
    ids=["two gates", "a shape"],
)
def test_a_buffer_that_is_not_one_stream_has_no_direct_job(consumers):
    (alone,) = buffers_of(save(0, RELU))
    (buffer,) = buffers_of(*(save(number, found, storage=0) for number, found in enumerate(consumers)))
    assert direct_job(alone) and direct_job(buffer) is None


SQUARE = read_by("Pow", "self", arguments=(2,))
POSITIVE_ROWS = requirement_for(RuleContext(*NORM_IN_PARTS, torch.float32, 2, arguments=((1,), True)))


@pytest.mark.parametrize(
    "consumers",
    [
        [SQUARE, GELU],
        [consumer("compiled.norm", torch.float32, POSITIVE_ROWS, False)],
        [read_by("ScaledDotProductFlashAttentionForCpu", "value", arguments=(None,))],
    ],
    ids=["a limit on the scale", "a test of the signs", "attention"],
)
def test_the_native_call_measures_a_scale_only_if_it_is_a_plain_deviation(consumers):
    (alone,) = buffers_of(save(0, SQUARE))
    (buffer,) = buffers_of(*(save(number, found, storage=0) for number, found in enumerate(consumers)))
    assert job_for(alone, ()).deviation and job_for(buffer, ()).deviation is None


def test_views_with_gaps_become_buffers_of_their_own():
    thirds = [save(n, GELU, storage=0, view=View((64, 32), (96, 1), 32 * n)) for n in range(3)]
    buffers = buffers_of(*thirds)
    assert [buffer.span for buffer in buffers] == [third.view for third in thirds]
    assert {buffer.restores[0].view for buffer in buffers} == {View((64, 32), (32, 1), 0)}


@pytest.mark.parametrize(("width", "expected"), [(8, Exact), (64, (0.125, 1.0)), (1024, (0.25, 2.5))])
def test_a_norm_s_bound_depends_on_its_size(width, expected):
    norm = read_by("NativeLayerNorm", "input", arguments=((width,),))
    (buffer,) = buffers_of(save(0, norm, view=View((512, width), (width, 1), 0)))
    assert (Exact if buffer.values is None else (buffer.values.start, buffer.values.cap)) == expected
    assert buffer.values is None or buffer.table_shape == (512, 1)


def derivable(last_use=2):
    return [
        save(0, GELU, last_use=1),
        save(
            1, LAYER, formula=Formula(("GeluBackward0",), 0), origins=(0,), is_derived=True, last_use=last_use
        ),
        save(2, LOG, last_use=None),
    ]


@pytest.mark.parametrize(("last_use", "when"), [(2, 2), (END, 3)])
def test_an_origin_is_encoded_only_after_what_is_derived_from_it(last_use, when):
    ((found, (derive, encode)),) = schedule(derivable(last_use)).items()
    assert (found, derive, encode.guard) == (when, Derive(((1, LAYER),), (0,), True), ((0, GELU),))


FACTOR = read_by("Mul", "self")
NORM = read_by("NativeBatchNorm", "input", rank=4, arguments=(1e-5, True))


def decide(ops, consumers, origins, scope=Scope.ALL, version=0, clamp=(), leak=0.0, large=True):
    formula = Formula(tuple(f"{op}Backward0" for op in ops.split()), version, clamp, leak)
    return derivation(formula, tuple(consumers), tuple(origins), (large,) * len(origins), scope)


@pytest.mark.parametrize(
    ("ops", "follower", "origin", "limits"),
    [
        ("Gelu", LAYER, GELU, (0.08, 0.4)),
        ("Mul", LAYER, FACTOR, (0.1, 2)),
        ("ToCopy Mul", FACTOR, FACTOR, (0.1, 0.5)),
        ("NativeBatchNorm", LAYER, NORM, (0.25, 2.5)),
        ("NativeBatchNorm", GELU, NORM, (0.1, 0.3)),
    ],
)
def test_an_origin_is_capped_behind_a_curve_or_where_its_error_is_read_twice(ops, follower, origin, limits):
    (found,) = decide(ops, [follower], [origin]).origins
    assert (found.requirement.start, found.requirement.cap) == limits


def test_a_clamp_after_a_norm_asks_for_gaps():
    found = decide("Relu NativeBatchNorm", [RELU, LAYER], [NORM], clamp=(0, math.inf))
    assert found.gate == (0, math.inf)
    assert decide("Hardtanh NativeBatchNorm", [LAYER], [NORM], clamp=(0, 2**-6)) is None


@pytest.mark.parametrize(
    "arguments",
    [
        ("Gelu", [LOG], [GELU]),
        ("Gelu", [LAYER, NORM], [GELU]),
        ("Mul", [GELU], [FACTOR]),
        ("Mul", [LAYER], [RELU]),
        ("Relu Mul", [RELU], [FACTOR]),
        ("Relu Mul", [LAYER], [FACTOR]),
        ("NativeBatchNorm", [RELU], [NORM]),
        ("NativeBatchNorm", [read_by("Hardtanh", "self", arguments=(0, n)) for n in (3, 6)], [NORM]),
        ("LeakyRelu NativeBatchNorm", [LAYER], [NORM], Scope.ALL, 0, (0, math.inf), -0.1),
        ("Mul", [consumer(LAYER.name, LAYER.dtype, LAYER.requirement, True)], [FACTOR]),
        ("Mul", [LAYER], [FACTOR], Scope.ALL, 0, (), 0.0, False),
        ("NativeBatchNorm", [read_by("Abs", "self")], [NORM]),
        ("Mul", [LAYER], [FACTOR], Scope.ALL, 1),
        ("Mul", [LAYER], [FACTOR, FACTOR], Scope.ONE_ORIGIN),
        ("Mul", [FACTOR], [FACTOR], Scope.ONE_ORIGIN),
        ("Gelu", [LAYER], [GELU], Scope.REPEATS),
    ],
)
def test_what_cannot_be_derived(arguments):
    assert decide("Mul", [LAYER], [FACTOR], Scope.ONE_ORIGIN) and decide("Mul", [FACTOR], [FACTOR, FACTOR])
    assert decide(*arguments) is None


def test_a_plan_is_frozen_and_prints_as_a_table():
    plan = make_plan([*derivable(), parameter(3), save(4, RELU)])
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.steps[0].actions = ()
    assert str(plan).splitlines() == [
        "save  module  consumer     stored as                    restore        at",
        "0     m0      Gelu.self    values, start 0.08, cap 0.6  decode         2",
        "1     m1      Mm.self      nothing                      derive from 0  2",
        "2     m2      Log.self     exact: held elsewhere        keep",
        "3                          exact: a parameter           keep",
        "4     m4      Relu.result  gate                         its own gate   end",
    ]


def test_plans_that_begin_alike_have_the_same_prefix_whatever_their_sizes():
    def prefixes(view, last):
        trace = [save(0, GELU, last_use=1, view=view), save(1, last, last_use=2), save(2, LOG), parameter(3)]
        return [step.prefix for step in make_plan(trace).steps]

    first, second = prefixes(MATRIX, LOG), prefixes(View((32, 96), (96, 1), 0), GELU)
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, True, False, False]
