"""Cross-entropy's backward, computed in the decoded probabilities."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import comet
from comet.capture.graph import cross_entropy
from comet.policies import FixedBound
from comet.policies.base import Policy
from tests.training.gradients import Apply, gradient, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")

CLASSES = 300
LABELS = torch.arange(64) * 7 % CLASSES
LOSSES = {
    "labels": lambda x: F.cross_entropy(x, LABELS),
    "options": lambda x: F.cross_entropy(x, LABELS, torch.rand(CLASSES), ignore_index=7, label_smoothing=0.1),
    "each row": lambda x: F.cross_entropy(x, LABELS, reduction="none"),
    "soft": lambda x: F.cross_entropy(x, torch.randn(64, CLASSES).softmax(1)),
    "images": lambda x: F.cross_entropy(x.view(4, CLASSES, 4, 4), LABELS.view(4, 4, 4)),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_FEWEST_BYTES", 0)


class KernelInputs(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._log_softmax_backward_data.default:
            self.buffers = len({args[0].data_ptr(), args[1].data_ptr()})
        return func(*args, **(kwargs or {}))


def run(loss, policy, steps=1):
    torch.manual_seed(0)
    model = Apply(loss, 3 * torch.randn(64, CLASSES))
    if policy:
        comet.attach(model, policy, seed=1)
    with KernelInputs() as seen:
        return [gradient(model) for _ in range(steps)][-1], seen.buffers


@pytest.mark.parametrize("name", LOSSES)
def test_it_gives_the_kernels_gradient_from_one_buffer(monkeypatch, name):
    ours, buffers = run(LOSSES[name], Policy())
    assert buffers == 1
    assert noise_between(ours, run(LOSSES[name], None)[0]) < 0.01
    monkeypatch.setattr(cross_entropy, "_FEWEST_BYTES", 2**40)
    kernels, buffers = run(LOSSES[name], Policy())
    assert buffers == 2 and noise_between(ours, kernels) < 1e-10


def test_probes_pass_through_it():
    model = Apply(LOSSES["labels"], 3 * torch.randn(64, CLASSES))
    exact, compressor = gradient(model), comet.attach(model)
    noise = [noise_between(gradient(model), exact) for _ in range(8)][-1]
    assert not compressor.report().to_dict()["notes"]
    assert noise / 2 < compressor.report().noise < 2 * noise


def test_what_stays_exact_is_not_touched():
    ours, buffers = run(LOSSES["labels"], FixedBound(abs_error=0))
    assert buffers == 2 and torch.equal(ours, run(LOSSES["labels"], None)[0])


def test_sixteen_bits_are_too_coarse_for_it():
    assert run(lambda x: F.cross_entropy(x.bfloat16(), LABELS), Policy())[1] == 2


def test_a_log_softmax_that_the_user_can_see_is_not_touched():
    assert run(lambda x: F.nll_loss(x.log_softmax(1), LABELS), Policy())[1] == 2


def test_repeated_and_double_backward():
    model = Apply(LOSSES["labels"], torch.randn(64, CLASSES))

    def derivatives():
        loss, (x,) = model(), model.values
        first, again = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, again)
        return first, *torch.autograd.grad(
            torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), x
        )

    exact = derivatives()
    comet.attach(model, Policy())
    assert all(0 < noise_between(*pair) < 0.1 for pair in zip(derivatives(), exact, strict=True))


@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_anothers_hook_on_the_node_has_its_effect(register):
    model = Apply(LOSSES["labels"], torch.randn(64, CLASSES))
    exact = gradient(model)
    comet.attach(model, Policy())
    model.zero_grad()
    loss = model()
    getattr(loss.grad_fn.next_functions[0][0], register)(lambda *given: (given[-1][0] / 2,))
    loss.backward()
    expected = exact if register == "register_prehook" else -F.one_hot(LABELS, CLASSES).flatten() / 64
    assert noise_between(model.values[0].grad.flatten(), expected / 2) < 0.01


def test_compiled_autograd():
    model = Apply(LOSSES["labels"], torch.randn(64, CLASSES))
    exact = gradient(model)
    comet.attach(model, Policy())
    model.zero_grad()
    loss = model()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        loss.backward()
    assert 0 < noise_between(model.values[0].grad.flatten(), exact) < 0.01


def test_forward_mode_over_reverse():
    direction = torch.randn(64, CLASSES)
    model = Apply(
        lambda x: LOSSES["labels"](x + forward_ad.make_dual(0 * direction, direction)),
        torch.randn(64, CLASSES),
    )

    def product():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(torch.autograd.grad(model(), model.values[0])[0]).tangent

    exact = product()
    comet.attach(model, Policy())
    assert noise_between(product(), exact) < 0.1
