"""The traps of saved-tensor hooks. Training must be left alone."""

import copy
import gc
import io
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet
from comet import internals
from comet.internals import nn_module
from comet.policies.base import Policy
from tests.training import models
from tests.training.gradients import Apply, errors, flat_gradient, forms, gradient, live_bytes, noise_between

pytestmark = pytest.mark.usefixtures("without_tier")


def matrices(count):
    return torch.randn(count, 64, 64)


@pytest.mark.parametrize("build", [models.Cnn, lambda: models.Transformer(0.1)])
def test_losses_buffers_and_random_state_are_bit_for_bit(build):
    model = build()
    twin = copy.deepcopy(model)
    comet.attach(model)
    for step in range(4):  # with probes among them
        results = []
        for each in (model, twin):
            torch.manual_seed(step)
            loss = each(step)
            loss.backward()
            results.append([loss, torch.get_rng_state(), *each.buffers()])
        assert all(map(torch.equal, *results))


def test_inference_installs_nothing_and_keeps_fast_paths():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(4, 32, 32)
    with torch.no_grad():
        expected = layer(x)
        compressor = comet.attach(layer)
        assert torch.equal(layer(x), expected)
    hooks = []
    layer.register_forward_hook(lambda *_: hooks.append(internals.active_pack_hook()))
    with torch.inference_mode():
        layer(x)
    assert hooks == [None]
    assert compressor.report().raw_bytes == 0


def test_detach_leaves_no_trace_and_a_live_graph_still_runs(device):
    model = models.Cnn().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    before = [set(vars(module)) for module in model.modules()]
    exact = gradient(model)
    compressor = comet.attach(model, comet.policies.COMET(optimizer))
    gradient(model)
    loss = model()
    compressor.detach()
    compressor.detach()
    loss.backward()
    assert [set(vars(module)) for module in model.modules()] == before
    assert not any(parameter._backward_hooks for parameter in model.parameters())
    assert not optimizer._optimizer_step_post_hooks
    assert noise_between(gradient(model), exact) < 1e-8


def test_it_lasts_when_the_handle_is_dropped_and_goes_with_the_model():
    model = models.Cnn()
    exact = gradient(model)
    comet.attach(model)
    gc.collect()
    assert noise_between(gradient(model), exact) > 1e-4
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_attaching_twice_is_refused():
    model = models.Cnn()
    first = comet.attach(model)
    with pytest.raises(ValueError, match="already"):
        comet.attach(model)
    first.detach()
    comet.attach(model)


@pytest.mark.parametrize("size", [4, 64])
@pytest.mark.parametrize("function", [torch.sin, F.gelu])
def test_a_change_in_place_raises_as_it_does_without_us(function, size):
    def spoil(x):
        y = function(x)
        x.mul_(11)
        return y

    model = Apply(spoil, torch.randn(size, size))
    comet.attach(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model().sum().backward()


def test_a_parameter_changed_before_backward_raises():
    model = models.Cnn()
    comet.attach(model)
    loss = model()
    with torch.no_grad():
        model.head[-1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reused_addresses_are_not_mistaken_for_earlier_tensors(device):
    def many(x):
        F.gelu(x * 100)  # a graph that is dropped
        return sum(F.gelu(x.roll(shift)) * shift for shift in range(1, 30))

    result = errors(Apply(many, *matrices(1)).to(device), draws=1)
    assert result.noise < 0.01
    assert len(result.report.sites) in (29, 30)


VIEWS = {
    "saved twice": (lambda x, w: (x @ w) + (x.T @ w), 2, 6),
    "thirds": (lambda x, w: torch.addcmul(*(x.repeat(1, 3).view(64, 3, 64).unbind(1))), 2, 6),
    "overlapping": (lambda x, w: x[1:] * x[:-1], 1, 5),
    "windows": (lambda x, w: F.gelu(x.unfold(1, 32, 1)), 1, 5),
    "broadcast": (lambda x, w: F.gelu(x.expand(50, 64, 64)), 1, 5),
    "broadcast with gaps": (lambda x, w: F.gelu(x[:, ::2].expand(3, 64, 32)), 1, 9),
    "a small part": (lambda x, w: F.gelu(x.repeat(100, 1)[64:128]), 1, 500),
    "a small exact part": (lambda x, w: x.repeat(100, 1)[70, ::2].sin(), 1, 1000),
    "an exact part with gaps": (lambda x, w: x.repeat(1, 100)[:, 5:69].log1p().nan_to_num(), None, 30),
}


@pytest.mark.parametrize("name", VIEWS)
def test_memory_is_stored_once_and_only_as_far_as_it_is_viewed(device, name):
    function, sites, ratio = VIEWS[name]
    result = errors(Apply(function, *matrices(2).abs()).to(device), draws=1)
    assert result.noise < 0.02
    assert sites in (None, len(result.report.sites))
    assert result.report.ratio > ratio


def test_what_the_caller_or_the_model_holds_is_left_alone(device):
    model = nn.Linear(64, 64).to(device)
    data = torch.randn(1000, 64, device=device)
    result = errors(model, data[:256], draws=1)
    assert (result.noise, result.report.raw_bytes) == (0, 0)


def test_what_the_model_returns_beside_its_loss_is_compressed_too():
    model = Apply(lambda x: (F.gelu(x).sum(), x), *matrices(1))
    compressor = comet.attach(model)
    model()
    assert forms(compressor.report()) == {"Gelu.self": "values"}


def test_tensors_go_in_forward_and_streams_in_backward():
    held = {}

    def chain(x):
        x.register_hook(lambda _: held.update(late=live_bytes()))
        for _ in range(20):
            x = F.gelu(x) + 1
        held["forward"] = live_bytes()
        return x.sum()

    model = Apply(chain, torch.randn(256, 256))
    compressor = comet.attach(model, Policy())
    start, one = live_bytes(), 256 * 256 * 4
    loss = model()
    stored = compressor.report().stored_bytes
    assert (
        held["forward"] - start < stored + 8 * one
    )  # a window, and a few that wait for what may follow from them
    assert stored <= live_bytes() - start < stored + 1000
    loss.backward()
    assert held["late"] - start < one + 1000
    assert live_bytes() - start < 1000


def test_a_forward_pass_without_backward_leaks_nothing():
    model = models.Transformer()
    comet.attach(model)
    model()
    start = live_bytes()
    gc.disable()
    try:
        for step in range(5):
            output = weakref.ref(model(step))
            assert output() is None
        assert not [o for o in gc.get_objects() if type(o).__name__ == "Encoded"]
    finally:
        gc.enable()
    assert live_bytes() <= start


def test_seeds():
    def lossy(**options):
        model = Apply(lambda a, b: a * b, *torch.ones(2, 1, 1) * torch.linspace(0, 1, 4096))
        comet.attach(model, Policy(), **options)
        return gradient(model), gradient(model)

    torch.manual_seed(5)
    first, second = lossy()
    torch.manual_seed(5)
    assert torch.equal(lossy()[0], first)
    assert not torch.equal(first, second)
    assert not torch.equal(*first.chunk(2))  # two saves of the same values
    assert torch.equal(lossy(seed=5)[0], first)
    assert not torch.equal(lossy(seed=6)[0], first)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_everything_unpacks_with_its_own_dtype_and_shape(device, dtype):
    def saved(model):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            nodes, found = [model().grad_fn], []
            while nodes:
                node = nodes.pop()
                tensors = [getattr(node, f"_saved_{slot}") for slot in internals.slots_of(type(node))]
                found += [(t.dtype, t.shape, t.device) for t in tensors if isinstance(t, torch.Tensor)]
                nodes += [parent for parent, _ in node.next_functions if parent is not None]
        return found

    for model in (models.Cnn().to(device), models.Transformer().to(device)):
        expected = saved(model)
        comet.attach(model)
        assert saved(model) == expected


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sparse.mm(torch.eye(64).to_sparse(), x),
        lambda x: torch.nested.as_nested_tensor([x, x[:40]], layout=torch.jagged).sin().values(),
        lambda x: (torch.complex(x, x).conj() * torch.complex(x, x + 1)).real,
        lambda x: torch.complex(x, x + 1).conj().imag.sin(),
        lambda x: x.as_subclass(Tagged).sin().as_subclass(torch.Tensor),
        lambda x: x * torch.from_numpy(x.detach().numpy().copy()),
        lambda x: x[:0].sin().sum() + x.sum(),
    ],
)
def test_unusual_tensors_pass_through(function):
    assert errors(Apply(function, *matrices(1)), draws=1).noise == 0


def test_sites_keep_their_names_when_layers_are_skipped_shared_or_resized():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.optional, self.last = (nn.Linear(64, 64) for _ in range(3))
            self.shared = nn.GELU()

        def forward(self, x, skip):
            x = self.shared(self.first(x))
            return self.shared(self.last(x if skip else self.optional(x))).sum()

    model, names = Net(), []
    compressor = comet.attach(model)
    for rows, skip in ((64, False), (200, True)):
        model(torch.randn(rows, 64), skip).backward()
        names.append({site["name"] for site in compressor.report().sites})
    assert names[1] == {"shared:Gelu.self#0", "shared:Gelu.self#1", "last:Addmm.mat1#0"}
    assert names[0] - names[1] == {"optional:Addmm.mat1#0"}


def test_two_forward_passes_before_one_backward(device):
    model = models.Cnn().to(device)
    model.head.eval()
    (model(0) + model(1)).backward()
    exact = flat_gradient(model)
    compressor = comet.attach(model)
    for _ in range(6):
        model.zero_grad()
        (model(0) + model(1)).backward()
        assert noise_between(flat_gradient(model), exact) < 0.1
    assert compressor.report().to_dict()["steps"] == 6


def test_a_retained_graph_unpacks_to_the_same_values():
    model = models.Transformer()
    comet.attach(model)
    for _ in range(3):
        loss, parameters = model(), list(model.parameters())
        first = torch.autograd.grad(loss, parameters, retain_graph=True)
        assert all(map(torch.equal, first, torch.autograd.grad(loss, parameters)))


def test_double_backward_within_the_region(device):
    net = nn.Sequential(
        nn.Linear(64, 128), nn.LeakyReLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 1)
    ).to(device)
    x = torch.randn(128, 64, device=device, requires_grad=True)

    def penalised():
        net.zero_grad()
        score = net(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score / 100 + slope.square().sum()).backward()
        return flat_gradient(net)

    exact, compressor = penalised(), comet.ActivationCompressor(net)
    noises = []
    for _ in range(8):
        with compressor:
            noises.append(noise_between(penalised(), exact))
    # A GPU's backward thread has no region, so it finds the saves of a traced step still exact.
    assert max(noises) < 0.1 and min(noises[device.type == "cuda" :]) > 0, noises


@pytest.mark.parametrize("exception", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("attached", [True, False])
def test_an_exception_in_forward_leaves_nothing_behind(exception, attached):
    def fail(*_):
        raise exception

    model = models.Cnn()
    exact = gradient(model)
    compressor = comet.attach(model) if attached else comet.ActivationCompressor(model)
    start = live_bytes()
    with model.head.register_forward_hook(fail), pytest.raises(exception):
        if attached:
            model()
        with compressor:
            model()
    assert internals.active_pack_hook() is None
    assert internals.innermost_function_mode() is None
    assert live_bytes() <= start
    with compressor:
        assert 0 < noise_between(gradient(model), exact) < 0.1


def test_copies_and_pickles_of_the_model_are_plain():
    model = models.Cnn()
    exact = gradient(model)
    compressor = comet.attach(model)
    torch.save(model, file := io.BytesIO())
    assert b"comet" not in file.getvalue()
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(gradient(other), exact)
    assert compressor.report().raw_bytes == 0


def test_a_replica_runs_its_own_parameters():
    model = nn.Linear(4, 4, bias=False)
    comet.attach(model)
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(4, 4), None
    with pytest.warns(UserWarning, match="DataParallel"):
        assert not replica(torch.ones(4)).any()


def test_it_warns_once_when_the_model_is_never_called():
    model = models.Cnn()
    comet.attach(model)
    with pytest.warns(UserWarning, match="nothing was compressed"):
        model.forward().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.forward().backward()


def test_it_warns_when_it_hides_other_hooks():
    model = models.Cnn()
    comet.attach(model)
    with torch.autograd.graph.save_on_cpu(), pytest.warns(UserWarning, match="save_on_cpu"):
        model()


def test_a_block_covers_the_loss_and_may_hold_the_whole_loop(device):
    model = nn.Linear(32, 500).to(device)
    x, target = torch.randn(64, 32, device=device), torch.arange(64, device=device)
    with comet.ActivationCompressor(model) as compressor:
        for _ in range(3):
            F.cross_entropy(model(x), target).backward()
    report = compressor.report()
    assert forms(report)["LogSoftmax.result"] == forms(report)["NllLoss.self"] == "probabilities"
    assert report.raw_bytes < 2 * 64 * 500 * 4
    assert report.to_dict()["steps"] == 3
    assert nn_module.call_override(model) is None


def test_other_threads_are_left_alone_and_two_compressors_run_at_once():
    nets = [models.Cnn() for _ in range(3)]
    exact = [gradient(net.eval()) for net in nets]
    for net in nets[:2]:
        comet.attach(net)
    noises = [[], [], []]

    def train(index):
        noises[index] += [noise_between(gradient(nets[index]), exact[index]) for _ in range(6)]

    threads = [threading.Thread(target=train, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(each) for each in noises] == [6, 6, 6]
    assert all(0 < noise < 0.15 for noise in noises[0] + noises[1])
    assert max(noises[2]) < 1e-10


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_modules():
    model = nn.Sequential(nn.Linear(64, 64), torch.jit.script(nn.Linear(64, 64)), nn.GELU(), nn.Linear(64, 8))
    x = torch.randn(128, 64)
    exact = gradient(model, x)
    comet.attach(model)
    assert 0 < noise_between(gradient(model, x), exact) < 0.1
    assert torch.equal(torch.jit.script(model)(x), model(x))
