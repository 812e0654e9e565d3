"""Generated models, beside their plain twins. `make generated-models` runs many more."""

import pytest
from hypothesis import given, reject, settings

from tests.generated.checks import NoPlainGradient, Trial
from tests.generated.programs import (
    Checkpoint,
    Gated,
    Program,
    Read,
    ReadAttention,
    Residual,
    Twice,
    programs,
)

EXAMPLES = 50  # about a minute on one core


@settings(max_examples=EXAMPLES)
@given(programs())
def test_a_generated_model_keeps_every_promise(program):
    try:
        faults = Trial(program).faults
    except NoPlainGradient:
        reject()
    assert not faults, "\n".join([*map(str, faults), f'Its steps: python -m tests.generated "{program}"'])


HARD = {
    "a view that is changed in place": Program(["half_in_place", "tanh"]),
    "a dropped save that is changed in place": Program(["halves", Checkpoint(["mul_"])], seed=5),
    "a view with gaps": Program(["sliced", "linear"], budget=0.6, recompute=True),
    "gates in a checkpoint": Program(
        [Checkpoint(["linear_relu_", "causal_attention", "sin"], reentrant=True)], "two_backwards", seed=3
    ),
    "a bias that cancels in a reentrant checkpoint": Program(
        [
            ReadAttention("attribute"),
            Checkpoint([Checkpoint(["logsigmoid", "written_out_layer_norm"], True), "mish", "mlp"], True),
            *("joint_attention", "causal_attention", "max_pool"),
        ],
        "two_backwards",
        seed=3,
    ),
    "another loss that shows only in its new sites": Program(
        [
            Gated(["function_sharing_with_linear", Residual(["linear_add_", "addcmul", "addcmul"])]),
            Checkpoint([ReadAttention("hook"), Residual(["linear_add_", "glu"]), "lerp"]),
            "mish",
        ],
        "pooled",
        change=(12, "distillation"),
        form="with",
        seed=2,
    ),
    "a custom Function's scale of large values": Program(
        [
            Read("attribute", "log"),
            Gated(["clamp", "written_out_layer_norm"]),
            "function_saving_a_weight",
            Gated(["batch_norm", Residual([Read("hook", "log"), "avg_pool"])]),
        ],
        "ranking",
        precision="bfloat16",
        seed=2,
    ),
    "a cancellation that grows while it is measured": Program(
        ["offset", Checkpoint(["glu"], reentrant=True), ReadAttention("hook")],
        "preference",
        change=(12, "binary"),
        precision="bfloat16",
        offload=True,
        batch=13,
        seed=6,
    ),
    "tokens that are zero": Program(
        ["overlapping", "masked_attention", Residual(["einsum_by_head", "rotary"])],
        "contrastive",
        form="with",
        seed=6,
    ),
    "far less noise than the roles have": Program(
        ["sin", "avg_pool", "sigmoid"], "ranking", form="with", seed=7
    ),
    "errors that line up behind an inner loss": Program(
        [
            Twice(["written_out_attention", Twice(["linear_add_", "function", "atan2"])]),
            ReadAttention("attribute"),
        ],
        "ranking",
        precision="bfloat16",
        batch=13,
        seed=4,
    ),
    "a budget that lossless storage nearly meets": Program(
        [
            Read("attribute", "log"),
            "written_out_gelu",
            "hardtanh",
            Checkpoint([Read("attribute", "neighbours")]),
        ],
        "ranking",
        form="with",
        offload=True,
        budget=0.6,
        batch=13,
        seed=2,
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_a_hard_program(name):
    assert not Trial(HARD[name]).faults
