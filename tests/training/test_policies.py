"""Each policy delivers what it is asked for."""

import copy
import io
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import comet
from comet.measure.step import MeasuredStep
from comet.policies import ACGC, COMET, GACT, FixedBound, GradientNoise
from tests.training import models
from tests.training.gradients import Apply, errors, forms, gradient, noise_between


class Run:
    """A model with its untouched twin. The optimizer gathers momentum and leaves the weights alone."""

    def __init__(self, model, policy, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.0, 0.9)):
        self.model, self.twin = model, copy.deepcopy(model)
        self.optimizer = optimizer(model.parameters())
        self.compressor = comet.attach(model, policy(self.optimizer) if callable(policy) else policy, seed=0)
        self.step = 0

    def train(self, steps, *arguments):
        for _ in range(steps):
            self.step += 1
            lossy = gradient(self.model, self.step, *arguments)
            self.optimizer.step()
        return lossy

    def noise(self, steps=4, *arguments):
        return statistics.mean(
            noise_between(self.train(1, *arguments), gradient(self.twin, self.step, *arguments))
            for _ in range(steps)
        )

    def layer_noises(self, steps=6, *arguments):
        """Squared errors over squared gradients, each summed over some batches."""
        sums = defaultdict(lambda: 0)
        for _ in range(steps):
            self.noise(1, *arguments)
            for (name, ours), exact in zip(
                self.model.named_parameters(), self.twin.parameters(), strict=True
            ):
                sums[name] += torch.stack([ours.grad - exact.grad, exact.grad]).flatten(1).square().sum(1)
        return {name: (error / square).item() for name, (error, square) in sums.items()}

    def bounds(self):
        return {site.name: site.multiple for site in self.compressor._steps.sites if site.multiple}


@pytest.fixture
def measured_steps(monkeypatch):
    """For each measured step, how many times backward was repeated."""
    counts = []
    start, repeat = MeasuredStep.__init__, comet.measure.probes.rerun

    def counting_start(*arguments):
        counts.append(0)
        start(*arguments)

    def counting_repeat(*arguments):
        counts[-1] += 1
        return repeat(*arguments)

    monkeypatch.setattr(MeasuredStep, "__init__", counting_start)
    monkeypatch.setattr(comet.measure.probes, "rerun", counting_repeat)
    return counts


@pytest.mark.parametrize("build", [models.Cnn, models.Transformer])
def test_gradient_noise_holds_its_level_and_knows_it(device, build):
    ratios = []
    for level in (0.003, 0.05):
        run = Run(build().to(device), GradientNoise(level))
        run.train(16)
        noise, told = np.mean([(run.noise(1), run.compressor.report().noise) for _ in range(4)], 0)
        report = run.compressor.report()
        layers = run.layer_noises()
        high = statistics.quantiles(layers.values(), n=10, method="inclusive")[-1]
        sizes = {name: p.numel() for name, p in run.model.named_parameters() if p.ndim == 2}
        matrices = sum(layers[name] * size for name, size in sizes.items()) / sum(sizes.values())
        assert noise < 1.5 * level
        assert high < 7 * level
        assert max(layers.values()) < 20 * level
        assert noise > level / 3 or high > 1.5 * level or matrices > 0.6 * level, "no budget is used"
        assert 1 / 1.5 < told / noise < 1.5
        ratios.append(report.ratio)
    assert ratios[1] > 1.25 * ratios[0]


@pytest.mark.usefixtures("without_tier")
def test_the_first_step_of_every_policy_is_at_the_starting_bounds():
    for policy in (None, COMET, ACGC(), GACT()):
        run = Run(models.Cnn(), policy)
        run.train(1)
        assert all(site.multiple == site.start for site in run.compressor._steps.sites)


@pytest.mark.slow
def test_once_settled_it_repeats_few_backward_passes(measured_steps):
    run = Run(models.Transformer(), None)
    run.train(16, 1)
    measured_steps.clear()
    run.train(400, 1)
    assert 5 <= sum(measured_steps) <= 400 / 30
    assert len(measured_steps) <= 400 / 40


def test_it_follows_a_model_that_learns():
    run = Run(models.Transformer(), None, lambda parameters: torch.optim.Adam(parameters, 3e-3))
    error = square = 0
    for step in range(100):
        lossy = gradient(run.model, step % 4, 2)
        if step >= 60:  # by now attention is sharp, and the first bounds would give several times the noise
            run.twin.load_state_dict(run.model.state_dict())
            exact = gradient(run.twin, step % 4, 2)
            error, square = error + (lossy - exact).square().sum(), square + exact.square().sum()
        run.optimizer.step()
    assert 0.01 < error / square < 0.1


def test_it_measures_again_when_layers_are_unfrozen(measured_steps):
    model = models.Cnn()
    model.stem.requires_grad_(False), model.blocks.requires_grad_(False)
    run = Run(model, None)
    run.train(18)
    measured_steps.clear()
    model.requires_grad_(), run.twin.requires_grad_()
    run.train(6)
    assert len(measured_steps) == 6
    assert run.noise(3) < 0.075
    assert sum(site.multiple != site.start for site in run.compressor._steps.sites) > 5


@pytest.mark.parametrize(("period", "offset"), [(10, 9), (16, 0), (21, 12)])
def test_a_branch_that_seldom_runs_is_measured_once_and_then_compressed(measured_steps, period, offset):
    model = Apply(
        lambda x: nn.functional.gelu(x) + (nn.functional.mish(x + 1) if is_rare else 0), torch.randn(128, 64)
    )
    compressor = comet.attach(model)
    for step in range(5 * period + offset + 1):
        is_rare = step % period == offset
        gradient(model)
    assert len(measured_steps) <= 22
    assert forms(compressor.report()) == {"Gelu.self": "values", "Mish.self": "values"}


def test_a_length_that_varies_in_any_dimension_brings_no_measurement(measured_steps):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
    comet.attach(model)
    for step in range(50):
        gradient(model, torch.randn(2, 20 + step, 4, 32))
    assert len(measured_steps) <= 11 and sum(measured_steps) <= 18


def test_settling_takes_few_passes_and_a_new_size_none(measured_steps):
    run = Run(models.Transformer(), None)
    run.train(18, 2)
    assert sum(measured_steps) <= 18
    measured_steps.clear()
    assert run.noise(4, 8) < 0.075
    assert sum(measured_steps) <= 1


def test_comet_holds_the_error_to_a_share_of_the_momentum(device):
    run = Run(models.Cnn().to(device), lambda optimizer: COMET(optimizer, share=0.1))
    run.train(56)  # for the momentum to level off
    run.noise(1)
    ours, exact = run.model.head[-1].weight, run.twin.head[-1].weight
    momentum = run.optimizer.state[ours]["momentum_buffer"].abs().mean()
    assert ((ours.grad - exact.grad).std() / momentum).item() == pytest.approx(0.1, rel=0.4)


def test_comets_bounds_follow_the_momentum():
    run = Run(models.Cnn(), COMET)
    run.train(12)
    before = run.bounds()
    for _ in range(40):
        for state in run.optimizer.state.values():
            state["momentum_buffer"].mul_(0.1)
        run.train(1)
    assert statistics.median(run.bounds()[name] / bound for name, bound in before.items()) < 0.85


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.Adam(p, 0.0),
        lambda p: torch.optim.SGD(p, 0.0),
        lambda p: torch.optim.RMSprop(p, 0.0),
    ],
)
def test_comet_puts_all_optimizers_on_one_scale(optimizer):
    runs = Run(models.Cnn(), COMET), None
    runs = runs[0], Run(copy.deepcopy(runs[0].twin), COMET, optimizer)
    for run in runs:
        run.train(14)
    sgd, other = (run.bounds() for run in runs)
    assert all(0.65 < other[name] / bound < 1.5 for name, bound in sgd.items())


def test_comet_minds_a_loss_scale_and_accumulation():
    """It takes the accumulated batches to differ, so two equal ones make its bounds √2 tighter."""
    plain = Run(models.Cnn(), COMET)
    scaled = Run(copy.deepcopy(plain.twin), COMET)
    plain.train(14)
    for step in range(14):
        scaled.model.zero_grad()
        for _ in range(2):
            (scaled.model(step + 1) * 512).backward()
        for parameter in scaled.model.parameters():
            parameter.grad /= 1024
        scaled.optimizer.step()
    assert all(0.5 < scaled.bounds()[name] / bound < 1.2 for name, bound in plain.bounds().items())


@pytest.mark.usefixtures("without_tier")
def test_comet_says_when_its_optimizer_is_another_models():
    run = Run(models.Cnn(), COMET(optimizer := torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)))
    run.train(2)
    assert "optimizer has not stepped" in str(run.compressor.report())
    assert not optimizer.state


@pytest.mark.parametrize("tolerance", [0.01, 0.1])
def test_acgc_holds_each_layer_to_its_tolerance(device, tolerance):
    run = Run(models.Cnn().to(device), ACGC(tolerance))
    run.train(12)
    noises = run.layer_noises()
    for name in ("blocks.0.0.weight", "blocks.1.0.weight", "head.3.weight"):
        assert 0.5 * tolerance < noises[name] < 1.5 * tolerance


@pytest.mark.filterwarnings("ignore:comet")
@pytest.mark.parametrize("probes", [True, False])
@pytest.mark.parametrize("bits", [3, 5])
def test_gact_meets_its_average(device, bits, probes):
    run = Run(models.Transformer().to(device), GACT(bits, probes=probes))
    run.train(12)
    run.compressor.report()
    lossy = [site for site in run.compressor._steps.sites if site.multiple]
    assert 8 * sum(s.stored_bytes for s in lossy) / sum(s.values for s in lossy) == pytest.approx(
        bits, abs=0.15
    )


def test_gact_gains_from_its_probes_and_warns_of_too_few_bits():
    model = models.Transformer()
    blind, probing = Run(copy.deepcopy(model), GACT(5, probes=False)), Run(copy.deepcopy(model), GACT(5))
    for run in (blind, probing):
        run.train(12)
    assert probing.noise() < 0.7 * blind.noise()
    with pytest.warns(UserWarning, match="own variance"):
        Run(model, GACT(1.2)).train(12)


@pytest.mark.parametrize("bound", [{"abs_error": 0.01}, {"rel_error": 0.001}])
@pytest.mark.parametrize(
    ("layer", "slot"), [(nn.Linear(64, 8), "mat1"), (nn.GELU(), "self"), (nn.LayerNorm(64), "input")], ids=str
)
def test_a_fixed_bound_holds(device, layer, slot, bound):
    values = torch.randn(128, 64, device=device)
    limit = bound.get("abs_error") or bound["rel_error"] * (values.max().double() - values.min().double())
    model = Apply(layer, values).to(device)
    comet.attach(model, FixedBound(**bound))
    error = (getattr(model().grad_fn, f"_saved_{slot}").double() - values.double()).abs().max()
    assert 0.9 * limit < error <= limit


def test_a_fixed_bound_of_zero_is_exact_and_a_huge_one_is_capped_where_it_would_bias():
    assert errors(models.Transformer(), policy=FixedBound(abs_error=0), draws=1).noise == 0
    result = errors(Apply(nn.GELU(), torch.randn(64, 64)), policy=FixedBound(abs_error=100))
    assert forms(result.report) == {"Gelu.self": "values"}
    assert result.bias < 0.02


@pytest.mark.parametrize("policy", [GradientNoise, ACGC, GACT, COMET])
def test_a_resumed_run_starts_settled(measured_steps, policy):
    make = policy if policy is COMET else lambda optimizer: policy()
    first = Run(models.Transformer(), make)
    first.train(14)
    state = first.compressor.state_dict()
    torch.save(json.loads(json.dumps(state)), file := io.BytesIO())
    second = Run(copy.deepcopy(first.twin), make)
    second.compressor.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.step = first.step
    measured_steps.clear()
    assert torch.equal(second.train(1), first.train(1))
    assert measured_steps == []
    assert second.compressor.state_dict() == first.compressor.state_dict()


@pytest.mark.usefixtures("without_tier")
def test_a_wrong_state_is_refused_and_changes_nothing():
    run = Run(models.Cnn(), None)
    run.train(1)
    earlier = run.compressor.state_dict()
    run.train(2)
    state = run.compressor.state_dict()
    wrong = [
        ("ACGC", ACGC().state_dict()),
        ("upgrade", earlier | {"version": 3}),
        ("incomplete", earlier | {"checks": {"x": 1}}),
        ("damaged", earlier | {"exact": [1]}),
        ("damaged", earlier | {"streams": "7"}),
        ("no policy", None),
    ]
    for cause, bad in wrong:
        with pytest.raises(ValueError, match=cause):
            run.compressor.load_state_dict(bad)
    assert run.compressor.state_dict() == state


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: GradientNoise(-0.1), "level"),
        (lambda: GradientNoise("0.1"), "level"),
        (lambda: GradientNoise(True), "level must be a number"),
        (lambda: GradientNoise(repeatable=[nn.ReLU]), "repeatable"),
        (lambda: GradientNoise(probes="no"), "probes"),
        (lambda: GradientNoise(repeatable=[print]), "repeatable"),
        (lambda: ACGC(math.nan), "tolerance"),
        (lambda: GACT(-1), "bits"),
        (lambda: COMET(nn.Linear(1, 1)), "optimizer"),
        (FixedBound, "exactly one"),
        (lambda: FixedBound(abs_error=-1), "abs_error"),
        (lambda: comet.attach(print), "model"),
        (lambda: comet.attach(nn.ReLU(), GradientNoise), "instance"),
        (lambda: comet.attach(nn.ReLU(), seed=0.5), "seed"),
        (lambda: comet.attach(nn.ReLU(), verify=1), "verify"),
        (lambda: comet.attach(nn.ReLU(), exclude=["nowhere.*"]), "nowhere"),
        (lambda: comet.attach(nn.ReLU(), exclude=[3]), "exclude"),
    ],
)
def test_wrong_arguments(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


def test_a_released_state_starts_settled_although_other_tensors_are_derived_now():
    """That release derived a ReLU's output from the norm before it."""
    state = json.loads((Path(__file__).parent / "golden" / "state-v1-cnn.json").read_text())
    exact = gradient(model := models.Cnn())
    compressor = comet.attach(model, offload=True)
    compressor.load_state_dict(state)
    assert all(1e-4 < noise_between(gradient(model), exact) < 0.1 for _ in range(12))
    assert compressor.report().to_dict()["exact_steps"] == 0 and not compressor.state_dict()["migrated"]


RELEASED = json.loads((Path(__file__).parent / "golden" / "states-v1.json").read_text())


@pytest.mark.parametrize("case", RELEASED)
def test_a_state_of_version_1_gives_every_site_the_bound_that_it_had(measured_steps, case):
    """But for one that others are now derived from, or that stayed exact then, which starts afresh."""
    policy, model = case.split()
    run = Run(getattr(models, model)(), COMET if policy == "COMET" else getattr(comet.policies, policy)())
    run.compressor.load_state_dict(RELEASED[case]["state"])
    run.step = 14
    run.train(1)
    sites = [site for site in run.compressor._steps.sites if site.start]
    released = {s.name: s.start for s in sites if s.module == "up"} | RELEASED[case]["multiples"]
    assert run.bounds() == {s.name: s.start if s.is_source else released[s.name] for s in sites}
    assert measured_steps == [] and not all(site.is_source for site in sites)
    run.train(RELEASED[case]["state"]["schedule"]["interval"] + 1)
    assert measured_steps


VERSION_2 = json.loads((Path(__file__).parent / "golden" / "states-v2.json").read_text())


@pytest.mark.parametrize("case", VERSION_2)
def test_a_state_of_version_2_opens_whole_and_starts_at_its_bounds(measured_steps, case):
    (policy, model), state = case.split(), VERSION_2[case]
    run = Run(getattr(models, model)(), COMET if policy == "COMET" else getattr(comet.policies, policy)())
    run.compressor.load_state_dict(copy.deepcopy(state))
    assert run.compressor.state_dict() == state
    run.step = 14
    run.train(1)
    assert run.bounds() == {name: s["multiple"] for name, s in state["sites"].items() if s["multiple"]}
    assert run.bounds() and measured_steps == []
