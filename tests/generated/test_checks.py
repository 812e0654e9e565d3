"""The generator draws what it claims to, and each check fails when its promise is broken."""

import pytest
import torch

from comet.policies.base import Noise
from tests.generated.__main__ import main
from tests.generated.checks import NoPlainGradient, Trial, differing
from tests.generated.losses import LOSSES
from tests.generated.ops import OPS
from tests.generated.programs import NODES, Program, numbered
from tests.generated.runs import Run, Twin


def test_the_numbered_programs_use_everything_and_can_be_pasted_back():
    programs = [numbered(number) for number in range(1000)]
    assert eval(text := repr(programs), dict(NODES)) == programs
    assert [name for name in [*OPS, *LOSSES] if repr(name) not in text] == []
    assert [name for name in NODES if f"{name}(" not in text] == []


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_every_op_repeats_in_plain_torch_and_has_a_float64_twin(precision):
    for name in OPS:
        twin = Twin(program := Program([name], precision=precision, batch=2))
        assert not differing(Run(program).step(0).gradients, twin.result(0).gradients), name
        plain, precise = twin.result(0).gradients["last"], twin.in_float64(0)["last"]
        assert ((plain - precise) ** 2).sum() < 0.05 * (precise**2).sum(), name


def test_a_program_that_torch_refuses_is_skipped():
    with pytest.raises(NoPlainGradient, match="inplace"):
        Trial(Program(["tanh", "mul_"]))


def with_gradient(name, change):
    return lambda run: run.model.get_parameter(name).register_hook(lambda grad: change(run, grad))


def after_forward(action):
    return lambda run: run.model.register_forward_hook(lambda *call: action(call[2][0]) and None)


def hoarding(run):
    kept = []
    after_forward(lambda y: kept.append(y.detach().clone()))(run)


def overstating(run):
    run.compressor._steps.policy.noise = lambda sites, kappa: Noise(0.9, {}, False)


FAULTS = {
    "forward": after_forward(lambda y: torch.rand(1).item()),
    "raises": after_forward(lambda y: 1 / 0),
    "loud step": with_gradient("last", lambda run, grad: grad * torch.nan),
    "settled noise": with_gradient("last", lambda run, grad: grad * 2),
    "report too low": with_gradient("first", lambda run, grad: grad * 3),
    "report too high": overstating,
    "parameter": with_gradient("body.0.p1.bias", lambda run, grad: grad * 2.1),
    "level 0": with_gradient("last", lambda run, grad: grad * 1.00001),
    "replay": with_gradient("last", lambda run, grad: grad * (1 + 1e-5 * run.compressor._steps._replays)),
    "leak": hoarding,
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_found(kind, monkeypatch):
    compress = Run.compress

    def faulty(run, policy, budget):
        compressor = compress(run, policy, budget)
        FAULTS[kind](run)
        return compressor

    monkeypatch.setattr(Run, "compress", faulty)
    assert kind in [fault.kind for fault in Trial(Program(["mlp"])).faults]


def test_a_budget_is_checked_from_outside(monkeypatch, capsys):
    text = repr(Program(["mlp", "mlp"], budget=0.3))
    assert main([text]) == 0
    monkeypatch.setattr("comet.budget.ledger.Ledger.make_room", lambda ledger: None)
    monkeypatch.setattr(
        "comet.report.report.Report.stored_bytes", property(lambda _: 0, lambda *_: None), raising=False
    )
    assert main([text]) == 1
    assert "budget: step" in capsys.readouterr().out
