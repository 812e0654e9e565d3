"""The rules and the planner, on traces that are written by hand."""

import dataclasses
import math

import pytest
import torch

from comet.codec.recipe import Mode
from comet.planning.actions import Derive, How, Store
from comet.planning.geometry import View
from comet.planning.planner import plan
from comet.planning.schedule import RECENT
from comet.planning.sites import Scope
from comet.planning.trace import Formula, Remarks, Save, consumer
from comet.rules.lookup import RuleContext, requirement_for
from comet.rules.reasons import Reason
from comet.rules.requirements import Exact, Gate, Integers
from comet.rules.table import NORM_IN_PARTS, OTHER_ROWS, ROWS
from comet.runtime.jobs import direct_job, job_for

MATRIX = View((64, 96), (96, 1), 0)


def read_by(op, slot, rank=2, **facts):
    context = RuleContext(f"{op}Backward0", slot, torch.float32, rank, **facts)
    return consumer(f"{op}.{slot}", torch.float32, requirement_for(context), False)


RELU, GELU, LOG = read_by("Relu", "result"), read_by("Gelu", "self"), read_by("Log", "self")
LAYER = read_by("Mm", "self", feeds_parameter=True)


def save(found, storage=None, view=MATRIX, others=0, **fields):
    """`others` are the tensors besides its handles that hold the storage."""
    return Save(0, storage, found, view, torch.float32, 4 * 64 * 96, others, **fields)


def planned(*saves, is_end=True, later=0, scope=Scope.ALL):
    """`later` saves have followed these."""
    storages = [index if each.storage is None else each.storage for index, each in enumerate(saves)]
    trace = tuple(
        each._replace(
            age=len(saves) - 1 - index + later,
            storage=storage,
            use_count=1 + storages.count(storage) + saves[storage].use_count,
        )
        for index, (each, storage) in enumerate(zip(saves, storages, strict=True))
    )
    return plan(trace, is_end, scope)


def buffers_of(*saves):
    (step,) = planned(*saves).tasks
    return step.action.buffers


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
    assert read_by("Clamp", "self").requirement == Exact(Reason.COMPARES)
    assert read_by("Hardtanh", "self", arguments=(-1, 6)).requirement == Gate((-1, 6))
    assert LAYER.requirement.terminal and not read_by("Mm", "self").requirement.terminal
    assert read_by("Mm", "mat2", needs_grad=False).requirement == Exact(Reason.WEIGHT)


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
    assert (unknown, mask) == (Exact(Reason.BYTES), Integers())


def test_aliases_share_one_buffer():
    (buffer,) = buffers_of(save(RELU), save(LAYER, storage=0))
    assert (buffer.consumers, buffer.values.mode) == (("Mm.self", "Relu.result"), Mode.DITHER_ZEROS)
    assert [(restore.member, restore.how) for restore in buffer.restores] == [
        (1, How.DECODE),
        (0, How.NONZERO),
    ]


def test_the_strictest_consumer_decides():
    (buffer,) = buffers_of(save(LAYER), save(GELU, storage=0))
    assert (buffer.values.start, buffer.values.cap, buffer.values.terminal) == (0.08, 0.5, False)
    (buffer,) = buffers_of(save(LAYER), save(LOG, storage=0))
    assert (buffer.values, buffer.exact) == (None, LOG.requirement)


def test_consumers_that_need_different_transforms_get_exact_values():
    (buffer,) = buffers_of(save(read_by("Tanh", "result")), save(GELU, storage=0))
    assert (buffer.values, buffer.exact) == (None, Exact(Reason.DIFFERENT_FORMS))


@pytest.mark.parametrize("thresholds", [(-math.inf, math.inf), (0, 3e38)])
def test_a_gate_needs_thresholds_that_its_dtype_can_hold(thresholds):
    (buffer,) = buffers_of(save(read_by("Hardtanh", "self", arguments=thresholds)))
    assert buffer.exact == Exact(Reason.NO_THRESHOLD)


@pytest.mark.parametrize(
    "consumers",
    [
        [read_by("Hardtanh", "self", arguments=(0, high)) for high in (1, 6)],
        [read_by("AvgPool2D", "self")],
    ],
    ids=["two gates", "a shape"],
)
def test_a_buffer_that_is_not_one_stream_has_no_direct_job(consumers):
    (alone,) = buffers_of(save(RELU))
    (buffer,) = buffers_of(*(save(found, storage=0) for found in consumers))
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
    (alone,) = buffers_of(save(SQUARE))
    (buffer,) = buffers_of(*(save(found, storage=0) for found in consumers))
    assert job_for(alone, ()).deviation and job_for(buffer, ()).deviation is None


def test_views_with_gaps_become_buffers_of_their_own():
    thirds = [save(GELU, storage=0, view=View((64, 32), (96, 1), 32 * n)) for n in range(3)]
    buffers = buffers_of(*thirds)
    assert [buffer.span for buffer in buffers] == [third.view for third in thirds]
    assert {buffer.restores[0].view for buffer in buffers} == {View((64, 32), (32, 1), 0)}


@pytest.mark.parametrize(("width", "expected"), [(8, Exact), (64, (0.125, 1.0)), (1024, (0.25, 2.5))])
def test_a_norm_s_bound_depends_on_its_size(width, expected):
    norm = read_by("NativeLayerNorm", "input", arguments=((width,),))
    (buffer,) = buffers_of(save(norm, view=View((512, width), (width, 1), 0)))
    assert (Exact if buffer.values is None else (buffer.values.start, buffer.values.cap)) == expected
    assert buffer.values is None or buffer.table_shape == (512, 1)


FACTOR = read_by("Mul", "self")
NORM = read_by("NativeBatchNorm", "input", arguments=(1e-5, True))
SOFTMAX, CLAMP = read_by("Softmax", "result", arguments=(1,)), read_by("Hardtanh", "self", arguments=(0, 6))


def formula(ops, sources=(1,), version=0):
    return Formula(
        tuple(f"{op}Backward0" for op in ops.split()), sources, version, *MATRIX[:2], torch.float32
    )


def kinds(found):
    return [(type(step.action), *step.members) for step in found.tasks]


def test_a_storage_is_stored_once_only_its_handles_hold_it():
    held, free = save(RELU, others=1), save(RELU)
    assert planned(held, free, is_end=False)[1:] == ((0,), ())
    assert planned(held, free, is_end=False, later=RECENT)[1:] == ((), ((0,),))
    assert kinds(planned(held, free, is_end=False)) == [(Store, 1)]


def test_at_the_end_only_the_caller_s_tensors_are_left():
    saves = save(LAYER, others=1, remarks=Remarks(is_callers=True)), save(LAYER, others=1), save(None)
    found = planned(*saves)
    assert kinds(found) == [(Store, 1), (Store, 2)] and found.tasks[0].is_held
    assert found.tasks[1].action.buffers[0].exact == Exact(Reason.NOT_FOUND)


@pytest.mark.parametrize("early", [GELU, SOFTMAX], ids=["a possible source", "a softmax"])
def test_a_save_waits_a_while_for_one_that_may_change_how_it_is_stored(early):
    assert not planned(save(early), is_end=False).tasks
    assert kinds(planned(save(early), is_end=False, later=RECENT)) == [(Store, 0)]


@pytest.mark.parametrize("unread", [save(None), save(LAYER, remarks=Remarks(is_awaited=True))])
def test_a_save_waits_until_the_graph_has_shown_its_consumer(unread):
    assert not planned(unread, is_end=False, later=RECENT).tasks


def test_memory_that_is_freed_or_is_not_torch_s_is_left_alone():
    assert planned(save(RELU)._replace(nbytes=0), save(RELU, is_resizable=False)) == ((), (), ())


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"is_changed": True}, Reason.CHANGED),
        ({"cuda_stream": 1}, Reason.TWO_STREAMS),
        ({"remarks": Remarks(reason=Reason.EXCLUDED)}, Reason.EXCLUDED),
        ({"remarks": Remarks(hazard=Reason.CREATE_GRAPH)}, Reason.CREATE_GRAPH),
    ],
)
def test_what_the_pass_has_shown_overrides_the_rule(facts, reason):
    (buffer,) = buffers_of(save(LAYER), save(LAYER, storage=0, **facts))
    assert buffer.exact == Exact(reason)


def test_a_hazard_leaves_a_gate_as_it_is():
    (buffer,) = buffers_of(save(RELU, remarks=Remarks(hazard=Reason.CREATE_GRAPH)))
    assert buffer.form == "gate"


@pytest.mark.parametrize(
    ("is_safe", "others", "form"), [(False, 0, "logarithm"), (True, 0, "values"), (True, 1, "logarithm")]
)
def test_a_softmax_is_coarse_only_if_a_matmul_alone_can_read_it(is_safe, others, form):
    (buffer,) = buffers_of(save(SOFTMAX, others=others, remarks=Remarks(is_safe=is_safe)))
    assert buffer.form == form


def test_a_source_is_stored_after_what_is_derived_from_it_even_if_it_is_held():
    found = planned(save(GELU, others=1), save(LAYER, formula=formula("Gelu")), is_end=False)
    assert kinds(found) == [(Derive, 1), (Store, 0)]
    assert found.tasks[0].sources == ((0, "Gelu.self"),) and found.tasks[1].is_source


def test_a_source_waits_while_more_may_follow_from_a_tensor_that_is_not_saved():
    first, second = (save(LAYER, formula=formula("Mul Gelu", (distance,))) for distance in (1, RECENT + 1))
    saves = save(GELU), first, *[save(LOG)] * (RECENT - 1), second
    assert planned(*saves, is_end=False).waiting == (0, 1, RECENT + 1)
    assert kinds(planned(*saves, is_end=False, later=RECENT))[:3] == [
        (Derive, RECENT + 1),
        (Derive, 1),
        (Store, 0),
    ]


@pytest.mark.parametrize(("op", "reader", "most"), [("Gelu", GELU, 2), ("Mul", FACTOR, 4 * RECENT)])
def test_a_chain_of_formulas_does_not_wait_for_its_end(op, reader, most):
    chain = [save(reader, formula=formula(op))] * 60
    assert len(planned(*chain, save(None, formula=formula(op)), is_end=False).waiting) <= most + 1


def test_a_source_waits_for_what_may_be_derived_from_it():
    saves = save(NORM), save(LAYER, others=1, formula=formula("NativeBatchNorm"))
    assert planned(*saves, is_end=False) == ((), (0, 1), ())
    assert kinds(planned(*saves, is_end=False, later=RECENT)) == [(Derive, 1), (Store, 0)]


@pytest.mark.parametrize(
    "source",
    [
        save(GELU, is_changed=True),
        save(GELU, others=1, remarks=Remarks(is_callers=True)),
        save(GELU, cuda_stream=1),
    ],
)
def test_what_cannot_be_a_source(source):
    assert kinds(planned(source, save(LAYER, formula=formula("Gelu"))))[-1] == (Store, 1)
    assert kinds(planned(save(LAYER, formula=formula("Gelu")))) == [(Store, 0)], "its source has been stored"


def decide(ops, consumers, sources, scope=Scope.ALL, version=0, view=MATRIX):
    """The sources' final consumers, or None if the tensor is not derived."""
    made = formula(ops, tuple(range(len(sources), 0, -1)), version)
    own = [save(found, storage=len(sources), formula=made) for found in consumers]
    derived, *stored = planned(*(save(found, view=view) for found in sources), *own, scope=scope).tasks
    return [step.action.consumers[0] for step in stored] if type(derived.action) is Derive else None


@pytest.mark.parametrize(
    ("ops", "dependent", "sources", "limits"),
    [
        ("Gelu", LAYER, [GELU], (0.08, 0.4)),
        ("Mul", LAYER, [FACTOR], (0.1, 2)),
        ("ToCopy Mul", FACTOR, [FACTOR], (0.1, 0.5)),
        ("NativeBatchNorm", LAYER, [NORM], (0.25, 2.5)),
        ("NativeBatchNorm", GELU, [NORM], (0.1, 0.3)),
        ("Hardtanh NativeBatchNorm", LAYER, [NORM, CLAMP], (0.25, 2.5)),
    ],
)
def test_a_source_is_capped_behind_a_curve_or_where_its_error_is_read_twice(ops, dependent, sources, limits):
    found = decide(ops, [dependent], sources)[0]
    assert (found.requirement.start, found.requirement.cap) == limits


@pytest.mark.parametrize(
    "arguments",
    [
        ("Gelu", [LOG], [GELU]),
        ("Gelu", [LAYER, NORM], [GELU]),
        ("Mul", [GELU], [FACTOR]),
        ("Mul", [LAYER], [RELU]),
        ("Hardtanh Mul", [LAYER], [CLAMP, CLAMP]),
        ("Mul Hardtanh Mul", [LAYER], [FACTOR, CLAMP]),
        ("NativeBatchNorm", [RELU], [NORM]),
        ("NativeBatchNorm", [read_by("Hardswish", "self")], [NORM]),
        ("Mul", [consumer(LAYER.name, LAYER.dtype, LAYER.requirement, True)], [FACTOR]),
        ("Mul", [LAYER], [FACTOR], Scope.ALL, 0, View((64, 1), (96, 1), 0)),
        ("Mul", [LAYER], [FACTOR], Scope.ALL, 1),
        ("Mul", [LAYER], [FACTOR, FACTOR], Scope.ONE_SOURCE),
        ("Mul", [FACTOR], [FACTOR], Scope.ONE_SOURCE),
        ("Gelu", [LAYER], [GELU], Scope.REPEATS),
    ],
)
def test_what_cannot_be_derived(arguments):
    assert decide("Mul", [LAYER], [FACTOR], Scope.ONE_SOURCE) and decide("Mul", [FACTOR], [FACTOR, FACTOR])
    assert decide(*arguments) is None


def test_equal_traces_get_the_same_frozen_plan():
    first, second = (planned(save(GELU), save(LAYER, formula=formula("Gelu"))) for _ in range(2))
    assert first is second
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.tasks[0].action.consumers = ()
