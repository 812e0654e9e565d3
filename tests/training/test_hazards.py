"""Uses of a saved tensor that its own rule does not foresee."""

import contextlib
import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet
from comet.policies import FixedBound
from tests.integrations.common import comet_warnings, mlp_block, stack
from tests.training.gradients import Apply, AtCap, errors, flat_gradient, forms, gradient, noise_between
from tests.training.setups import Gate, Twins

pytestmark = pytest.mark.usefixtures("without_tier")


def reasons(compressor):
    return {reader: site["reason"] for site in compressor.report().sites for reader in site["readers"]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "kinks"), [(F.hardswish, (-3, 3)), (lambda x: F.softplus(x, 2, 1), (0.5,))]
)
def test_a_value_stays_on_its_side_of_a_jump_in_the_slope(device, function, kinks, dtype):
    values = torch.cat([3 * torch.randn(8190), torch.tensor([kinks[0], kinks[-1]])]).to(device, dtype)
    model = Apply(function, values.view(128, 64))
    compressor = comet.attach(model, AtCap())
    restored = model().grad_fn._saved_self.flatten()
    assert compressor.report().ratio > 2
    assert (restored - values).abs().max() <= 0.6
    for kink in kinks:
        assert torch.equal((restored - kink).sign(), (values - kink).sign())


def test_a_written_out_norm_over_two_values_stays_exact():
    assert errors(Apply(nn.RMSNorm(2, elementwise_affine=False), torch.randn(2048, 2))).noise == 0


def test_a_gradient_penalty_is_warned_of_and_then_exact():
    def penalty(model, step):
        x = torch.randn(128, 64, generator=torch.Generator().manual_seed(step)).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    run = Twins(stack(mlp_block))
    with comet_warnings() as messages:
        first, *later = run.noises(penalty, 12)
    assert first > 0
    assert later == [0] * 11
    assert len(messages) == 1
    assert "create_graph" in messages[0]
    assert "create_graph" in reasons(run.compressor)["Gelu.self"]
    resumed = Twins(copy.deepcopy(run.twin))
    resumed.compressor.load_state_dict(json.loads(json.dumps(run.compressor.state_dict())))
    assert resumed.noises(penalty, 1) == [0]


def test_what_a_gradient_penalty_has_read_is_not_encoded_later_to_meet_a_budget():
    model, x = stack(mlp_block), torch.randn(128, 64, requires_grad=True)
    comet.attach(model, budget=800_000)
    output = model(x)
    before = output.grad_fn._saved_mat1.clone()
    with comet_warnings() as messages:
        torch.autograd.grad(output.sum(), x, create_graph=True)
    with comet_warnings():
        model(torch.randn(2048, 64))
    assert messages == []
    assert torch.equal(output.grad_fn._saved_mat1, before)


def test_a_model_that_runs_within_a_checkpoint_is_told_where_to_attach():
    model, x = mlp_block(), torch.randn(128, 64, requires_grad=True)
    exact = gradient(model, x)
    comet.attach(model)
    model.zero_grad()
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="runs within a checkpoint"):
        output = checkpoint(model, x, use_reentrant=False)
    output.backward(torch.randn_like(output))
    assert torch.equal(flat_gradient(model), exact)


class Routed(nn.Module):
    def __init__(self, select, reentrant):
        super().__init__()
        self.select, self.reentrant = select, reentrant
        self.first, self.dense, self.router = nn.Linear(64, 64), mlp_block(), nn.Linear(64, 8)

    def forward(self, x):
        x = checkpoint(self.dense, self.first(x), use_reentrant=self.reentrant)
        return checkpoint(lambda h: self.select(h, self.router(h)), x, use_reentrant=self.reentrant).relu()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "select",
    [lambda h, scores: h[scores.argmax(1) == 0], lambda h, scores: h * scores.topk(2).values[:, :1]],
    ids=["mask", "topk"],
)
def test_the_input_of_a_region_that_selects_by_value_stays_exact(select, reentrant):
    model, x = Routed(lambda h, s: select(h, s).sum(0).expand(64, -1) * 1, reentrant), torch.randn(2048, 64)
    compressor = comet.attach(model, FixedBound(abs_error=1))
    with comet_warnings() as messages:
        for step in range(3):
            model(x).sum().backward()
            found = [s["reason"] for s in compressor.report().sites if "checkpoint.input" in s["readers"]]
            is_known = step or not reentrant
            assert sorted(found) == ["", "a checkpointed region selects by value" if is_known else ""]
    assert len(messages) == reentrant


@pytest.mark.parametrize("second", [lambda p: p.gather(2, p.argmin(2, True)), lambda p: p.mean(1), None])
def test_attention_weights_that_also_feed_a_logarithm_keep_their_relative_precision(second):
    def attend(scores, values):
        weights = scores.softmax(-1)
        loss = (weights @ values).square().mean()
        return loss - second(weights).add(1e-12).log().mean() if second else loss

    model = Apply(attend, 3 * torch.randn(8, 32, 32), torch.randn(8, 32, 32))
    exact, compressor = gradient(model), comet.attach(model, AtCap())
    with comet_warnings() as messages:
        noises = [noise_between(gradient(model), exact) for _ in range(4)]
    assert forms(compressor.report())["Softmax.result"] == ("logarithm" if second else "values")
    assert not second or max(noises[len(messages) :]) < 0.3


@pytest.mark.parametrize("way", ["returned", "after the matmul"])
def test_attention_weights_that_may_reach_a_logarithm_keep_their_relative_precision(way):
    def attend(scores, values):
        mixed = (weights := scores.softmax(-1)) @ values.abs()
        return (mixed, weights) if way == "returned" else (mixed[..., 0].add(1e-12).log(),)

    compressor = comet.attach(model := Apply(attend, *torch.randn(2, 8, 32, 32)), AtCap())
    for _ in range(3):
        model()
    assert forms(compressor.report())["Softmax.result"] == "logarithm"


def test_attention_weights_that_reach_a_logarithm_long_after_are_warned_of_once():
    def attend(scores, values):
        mixed = later = scores.softmax(-1) @ values.abs()
        for _ in range(40):
            later = later.tanh()
        return (mixed + 1e-12).log().sum() + later.sum()

    compressor = comet.attach(model := Apply(attend, *torch.randn(2, 8, 32, 32)), AtCap())
    with comet_warnings() as messages:
        for _ in range(3):
            model().backward()
    assert ["seen too late" in message for message in messages] == [True]
    assert forms(compressor.report())["Softmax.result"] == "logarithm"


def test_log_probabilities_that_the_model_returns_serve_soft_targets_too():
    def classify(logits, returned):
        logarithms = logits.log_softmax(1)
        return F.nll_loss(logarithms, torch.arange(128)), logarithms if returned else None

    stored = []
    for returned in (False, True):
        model = Apply(lambda x, returned=returned: classify(x, returned), torch.randn(128, 128))
        compressor = comet.attach(model, comet.policies.base.Policy())
        for _ in range(2):
            model()
        stored.append(compressor.report().stored_bytes)
    assert stored[1] > 2 * stored[0]


def test_a_region_that_begins_to_select_is_noticed_in_a_later_step():
    model, x = Routed(lambda h, scores: h.tanh(), False), torch.randn(2048, 64)
    compressor = comet.attach(model, FixedBound(abs_error=1))
    for _ in range(3):
        model(x).sum().backward()
    assert compressor._steps.searches == 3, "a pass with checkpointed regions is always searched"
    model.select = lambda h, scores: h[scores.argmax(1) == 0].sum(0) * h
    model(x).sum().backward()
    assert "selects by value" in str(compressor.report())


def test_a_selection_that_no_graph_shows_is_named_when_it_fails():
    torch.manual_seed(1)  # for a router that leaves many rows near a tie
    constant = torch.randn(2048, 64)
    model = Routed(lambda h, scores: model.first(constant[scores.argmax(1) == 0]).sum(0) * h, False)
    comet.attach(model)
    with comet_warnings() as messages:
        for _ in range(16):  # in some steps as many rows change over as change back
            with contextlib.suppress(torch.utils.checkpoint.CheckpointError):
                model(torch.randn(2048, 64)).sum().backward()
    assert any("CheckpointError" in message for message in messages)


def test_rules_say_how_a_custom_function_reads_what_it_saves():
    model = Apply(Gate.apply, *torch.randn(2, 128, 64))
    assert errors(model).report.ratio == 1
    result = errors(model, rules={Gate: ("smooth", "linear")})
    assert result.report.ratio > 5
    assert 0 < result.noise < 0.01
    assert abs(result.bias) < 1e-4
    sites = errors(model, rules={Gate: ["exact", "linear"]}).report.sites
    assert [(site["form"], site["reason"]) for site in sites] == [
        ("exact", "`rules` says so"),
        ("values", ""),
    ]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([Gate], "must map"),
        ({"Gate": ("linear",)}, "subclasses of torch.autograd.Function"),
        ({nn.GELU: ("linear",)}, "subclasses of torch.autograd.Function"),
        ({Gate: (["linear"], "linear")}, r"has the name \['linear'\]"),
        ({Gate: "linear"}, "must be a tuple"),
        ({Gate: ("linear", "lineal")}, r"rules\[Gate\] has the name 'lineal'"),
        ({Gate: ("linear",)}, "has 1 names, but the Function saves 2"),
    ],
)
def test_wrong_rules(rules, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        errors(Apply(Gate.apply, *torch.randn(2, 128, 64)), rules=rules)


def test_a_custom_function_gets_its_parameter_with_its_attributes():
    class Accumulating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            weight.main_grad += x.T @ dy
            return dy @ weight.T, None

    model = Apply(lambda x: Accumulating.apply(x, model.weight), torch.randn(64, 64))
    model.weight = nn.Parameter(torch.randn(64, 64))
    model.weight.main_grad = torch.zeros(64, 64)
    comet.attach(model)
    for _ in range(3):
        model().sum().backward()
    torch.testing.assert_close(model.weight.main_grad, 3 * model.values[0].T @ torch.ones(64, 64))


def test_a_module_that_is_never_called_can_be_excluded():
    model, x = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True), torch.randn(8, 32, 64)
    sites = errors(model, x, exclude="*.out_proj").report.sites
    assert [site["readers"] for site in sites if site["reason"] == "it is excluded" and site["raw_bytes"]]
    assert "values" in {site["form"] for site in sites}


def step_with_another_graph_alive(model, x):
    with torch.autocast("cpu"):
        first, second = model(x).float().sum(), model(x).float().square().sum()
    second.backward()
    torch.optim.AdamW(model.parameters(), 1e-2, fused=True).step()
    model.zero_grad()
    first.backward()


def step_within_autocast(model, x):
    with torch.autocast("cpu"):
        model(x).float().sum().backward()
        torch.optim.SGD(model.parameters(), 1e-2).step()
        model.zero_grad()
        model(x).float().sum().backward()


@pytest.mark.parametrize("run", [step_with_another_graph_alive, step_within_autocast])
def test_backward_sees_the_cast_that_forward_used(run):
    model, x = stack(mlp_block), torch.randn(128, 64)
    plain = copy.deepcopy(model)
    comet.attach(model, FixedBound(abs_error=0))
    run(model, x), run(plain, x)
    assert torch.equal(flat_gradient(model), flat_gradient(plain))


def test_a_cast_of_a_parameter_that_was_edited_is_not_cast_again():
    def forward():
        weight = model.values[1].bfloat16()
        weight.detach().neg_()
        return model.values[0].bfloat16() @ weight

    model = Apply(None, *torch.randn(2, 64, 64))
    model.forward = forward
    assert errors(model, policy=FixedBound(abs_error=0)).noise == 0


@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_an_edit_through_data_is_found_and_the_step_can_be_repeated(earlier_steps):
    def step(model, edit):
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = model(x).float().sum()
        model[1][2].weight.data[0, 0] += edit
        loss.backward()

    model, x = stack(mlp_block), torch.randn(128, 64)
    comet.attach(model, FixedBound(abs_error=0))
    for _ in range(earlier_steps):
        step(model, 0)
    with pytest.raises(RuntimeError, match="autocast"):
        [step(model, 1) for _ in range(6 if earlier_steps else 1)]
    plain = copy.deepcopy(model)
    step(model, 1), step(plain, 1)
    assert torch.equal(flat_gradient(model), flat_gradient(plain))


def test_the_report_says_that_outputs_which_the_caller_holds_save_nothing():
    def hidden_states(x):
        return [x := x.tanh() for _ in range(4)]

    for function, is_told in ((hidden_states, True), (lambda x: hidden_states(x)[-1].sum(), False)):
        compressor = comet.attach(model := Apply(function, torch.randn(128, 64)))
        for _ in range(3):
            model()
            assert ("saving is 0.9×" in str(compressor.report())) == is_told
