"""A model that is compiled as a whole, by Inductor."""

import copy
import gc
import io
import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config as aot_config
from torch._functorch.partitioners import default_partition
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomPartitionerFn

import comet
from comet.policies import ACGC, FixedBound
from comet.runtime.forms.encoded import Encoded
from tests.integrations.common import (
    Chain,
    comet_warnings,
    flat_gradient,
    gradient,
    has_probed,
    noise,
    run_example,
    twins,
)
from tests.training.gradients import live_bytes

pytestmark = pytest.mark.usefixtures("without_tier")

X = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with inductor_config.patch({"cpp.vec_isa_ok": False}):  # or it compiles a trial for each instruction set
        yield


def products(kind=Chain):
    """All in library calls, so that no C++ is compiled."""
    return kind(*(nn.Linear(64, 64, bias=False) for _ in range(4)))


class Gated(nn.Module):
    """A Llama's norm and MLP, as Hugging Face writes them out."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(64) + 0.5)
        self.gate, self.up = nn.Linear(64, 192, bias=False), nn.Linear(64, 192, bias=False)
        self.down = nn.Linear(192, 64, bias=False)

    def forward(self, x):
        h = self.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def gated():
    return Chain(nn.Linear(64, 64), Gated(), Gated())


def compilations():
    return counters["stats"]["unique_graphs"]


def streams():
    live_bytes()
    return sum(type(each) is Encoded for each in gc.get_objects())


def _attach_then_wrap(model, **options):
    return comet.attach(model), torch.compile(model, **options)


def _wrap_then_attach(model, **options):
    return comet.attach(wrapper := torch.compile(model, **options)), wrapper


def _attach_then_in_place(model, **options):
    compressor = comet.attach(model)
    model.compile(**options)
    return compressor, model


def _in_place_then_attach(model, **options):
    model.compile(**options)
    return comet.attach(model), model


def _after_some_steps(model, **options):
    compressor = comet.attach(model)
    for _ in range(3):
        gradient(model, X)
    return compressor, torch.compile(model, **options)


def _forward_alone(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return comet.attach(model), model


def _within_a_block(model, **options):
    compressor, wrapper = comet.ActivationCompressor(model), torch.compile(model, **options)

    def call(x):
        with compressor:
            return wrapper(x)

    return compressor, call


SET_UPS = [
    _attach_then_wrap,
    _wrap_then_attach,
    _attach_then_in_place,
    _in_place_then_attach,
    _after_some_steps,
    _forward_alone,
    _within_a_block,
]


@pytest.mark.parametrize(
    ("set_up", "kind"),
    [(s, Chain) for s in SET_UPS] + [(s, nn.Sequential) for s in (*SET_UPS[:2], _after_some_steps)],
)
def test_every_order_saves_memory_and_leaves_a_twin_alone(set_up, kind):
    model, twin = twins(products(kind))
    plain = torch.compile(twin, fullgraph=True)
    exact = gradient(twin, X, plain)
    with comet_warnings() as messages:
        compressor, call = set_up(model, fullgraph=True)
        assert 0 < noise(gradient(model, X, call), exact) < 0.1
        count = compilations()
        for _ in range(10):
            assert 0 < noise(gradient(model, X, call), exact) < 0.1
    report = compressor.report()
    assert not messages
    assert report.ratio > 8
    assert {site["readers"][0] for site in report.sites} == {"CompiledFunction.tensors"}
    assert [site["module"] for site in report.sites] == ["1", "2", "3"]
    assert torch.equal(gradient(twin, X, plain), exact)
    assert compilations() == count

    compressor.detach()
    if set_up is not _within_a_block:
        assert torch.equal(gradient(model, X, call), exact)
        assert "CompiledFunction" in call(X).grad_fn.name()


def test_copies_of_an_attached_model_are_plain():
    model = products(nn.Sequential)
    wrapper = torch.compile(model)
    before, compressor = dict(vars(model)), comet.attach(wrapper)
    torch.save(model, file := io.BytesIO())
    assert b"comet" not in file.getvalue()
    assert vars(copy.deepcopy(model)).keys() == before.keys()
    compressor.detach()
    assert vars(model).keys() == before.keys()


def test_derivation_the_watch_and_probes():
    model, twin = twins(gated())
    exact, call = gradient(twin, X), torch.compile(model)
    compressor = comet.attach(call)
    found = [gradient(model, X, call) for _ in range(20)][-10:]
    report, single = compressor.report(), sum(noise(each, exact) for each in found) / 10
    assert single / 2 < report.noise < 2 * single < 0.15
    assert noise(torch.stack(found).mean(0), exact) < single / 4  # it averages out
    derived = {site["module"] for site in report.sites if site["derived_from"]}
    assert derived >= {"1.down", "2.down"}
    assert report.ratio > 12
    assert has_probed(compressor)
    assert not report.to_dict()["notes"]


def test_a_loss_that_cancels_is_seen_and_calibration_settles_it():
    def step(net):
        net.zero_grad()
        (loss := (net(X) - net(X + 0.01 * X.flip(0))).mul(X).mean()).backward()
        return loss, flat_gradient(net)

    model, twin = twins(products())
    exact, call = step(twin)[1], torch.compile(model)
    compressor = comet.attach(call)
    with comet_warnings() as messages:
        noises = [noise(step(call)[1], exact) for _ in range(8)]
    assert noises[0] > 1
    assert max(noises[3:]) < 0.15
    assert len(messages) == 1
    compressor.detach()

    compressor = comet.attach(call)
    compressor.calibrate(lambda: (call(X) - call(X + 0.01 * X.flip(0))).mul(X).mean())
    assert noise(step(call)[1], exact) < 0.15


def test_nothing_recompiles_for_a_bound_a_seed_or_a_budget():
    model, twin = twins(products())
    exact, call, noises = gradient(twin, X), torch.compile(model), []
    for options in ({"seed": 1}, {"seed": 2}, {"budget": "100kB"}, {"budget": "1GB"}, {"exclude": "*"}):
        compressor = comet.attach(call, **options)
        noises.append([noise(gradient(model, X, call), exact) for _ in range(4)][-1])
        assert compressor.report().stored_bytes <= (compressor.report().budget or 1e9)
        compressor.detach()
    assert compilations() == 1
    assert noises[0] != noises[1]
    assert min(noises[:3]) > 1e-4 > 1e-10 > max(noises[3:])


@pytest.mark.parametrize(
    "options", [{"budget": "1GB"}, {"policy": FixedBound(abs_error=0)}, {"exclude": "*"}]
)
def test_what_stays_exact_survives_the_reuse_of_buffers(options):
    model, twin = twins(gated())
    exact, call = gradient(twin, X), torch.compile(model)
    comet.attach(call, **options)
    assert all(noise(gradient(model, X, call), exact) < 1e-10 for _ in range(3))


def test_exclusion_goes_by_module_and_reaches_origins():
    model = gated()
    compressor = comet.attach(call := torch.compile(model), exclude="2.down")
    gradient(model, X, call)
    excluded = [site for site in compressor.report().sites if site["reason"] == "it is excluded"]
    assert [(site["module"], site["shape"]) for site in excluded] == [("2.down", [256, 192])] * 2
    assert compressor.report().ratio > 1.8


def test_a_layerwise_policy_gets_its_closed_forms():
    model, twin = twins(products())
    exact, call = gradient(twin, X), torch.compile(model)
    comet.attach(call, ACGC(0.01))
    found = [gradient(model, X, call) for _ in range(10)][-1]
    for ours, theirs in list(zip(found.chunk(4), exact.chunk(4), strict=True))[1:]:
        assert 0.002 < noise(ours, theirs) < 0.02


def test_new_lengths_compile_as_often_as_without_comet():
    model, twin = twins(products())
    plain, call = torch.compile(twin), torch.compile(model)
    exact = [gradient(twin, X[:rows], plain) for rows in (64, 96, 160, 200)]
    count, compressor = compilations(), comet.attach(call)
    for rows, expected in zip((64, 96, 160, 200), exact, strict=True):
        assert 0 < noise(gradient(model, X[:rows], call), expected) < 0.1
        assert compressor.report().raw_bytes == 3 * X[:rows].nbytes
    assert compilations() <= 2 * count


def test_graph_breaks():
    class Breaks(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    model, twin = twins(Chain(products(), Breaks(), products()))
    compressor = comet.attach(call := torch.compile(model))
    assert all(0 < noise(gradient(model, X, call), gradient(twin, X)) < 0.1 for _ in range(4))
    assert sum(site["form"] == "values" for site in compressor.report().sites) == 7


def test_streams_live_as_long_as_their_graph():
    model = products()
    comet.attach(call := torch.compile(model))
    before, output = streams(), call(X)
    assert streams() == before + 3
    del output
    assert streams() == before

    loss = call(X).square().sum()
    loss.backward(retain_graph=True)
    first = flat_gradient(model)
    loss.backward()
    assert torch.equal(flat_gradient(model), 2 * first)
    assert streams() == before


def test_autocast_stores_nothing_for_weights():
    def under_autocast(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net(x)

    model, twin = twins(products())
    compressor = comet.attach(call := torch.compile(model))
    found, exact = (
        gradient(model, X, partial(under_autocast, call)),
        gradient(twin, X, partial(under_autocast, twin)),
    )
    assert 0 < noise(found, exact) < 0.1
    weights = [site["form"] for site in compressor.report().sites if site["shape"] == [64, 64]]
    assert weights == ["cast again"] * 3
    result = under_autocast(call, X)  # in torch 2.11, the node's saves die with it
    saved = result.grad_fn.saved_tensors
    assert not any(x.dtype is torch.bfloat16 and x.shape == (64, 64) for x in saved)


def test_convolutions_keep_no_copy_of_a_weight_or_an_image_and_are_watched():
    model, twin = twins(Chain(*(nn.Conv2d(72, 72, 3, padding=1, bias=False) for _ in range(3))))
    images, compressor = torch.randn(2, 72, 12, 12), comet.attach(call := torch.compile(model))
    assert all(0 < noise(gradient(model, images, call), gradient(twin, images)) < 0.1 for _ in range(3))
    result = call(images)
    saved = {x.data_ptr() for x in result.grad_fn.saved_tensors if x.dtype is not torch.uint8}
    assert saved == {x.data_ptr() for x in (images, *model.parameters())}
    assert "is not watched" not in str(compressor.report())


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        widths = 64, 512, 512, 512, 64  # so that the compiler splits the graph at the buckets
        model, twin = twins(Chain(*(nn.Linear(*pair, bias=False) for pair in pairwise(widths))))
        call = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        compressor = comet.attach(call)
        assert all(0 < noise(gradient(model, X, call), gradient(twin, X)) < 0.1 for _ in range(6))
        assert compressor.report().ratio > 8
        assert has_probed(compressor)
    finally:
        torch.distributed.destroy_process_group()


def test_the_users_partitioner_and_memory_budget_apply():
    class Own(CustomPartitionerFn):
        calls = 0

        def __call__(self, graph, inputs, compiler, **options):
            Own.calls += 1
            return default_partition(graph, inputs, **options)

        def uuid(self):
            return None

    def raw_bytes():
        torch.compiler.reset()
        compressor = comet.attach(call := torch.compile(model := products()))
        gradient(model, X, call)
        return compressor.report().raw_bytes

    with inductor_config.patch(custom_partitioner_fn=Own()):
        usual = raw_bytes()
    assert Own.calls == 1
    with aot_config.patch(activation_memory_budget=0.4):
        assert raw_bytes() < usual


PROGRAM = """
import sys, torch, comet
from torch._dynamo.utils import counters
from tests.integrations.test_whole_model import X, products, inductor_config
inductor_config.cpp.vec_isa_ok = False
for attaches in sys.argv[1]:
    torch.compiler.reset()
    counters.clear()
    call = torch.compile(products())
    compressor = comet.attach(call) if attaches == "a" else None
    output = call(X)
    print(sum(x.untyped_storage().nbytes() == 1 for x in output.grad_fn.saved_tensors), end=" ")
    output.sum().backward()
    print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_the_compilers_cache_keeps_the_two_kinds_of_graph_apart(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def run(order):
        command = [sys.executable, "-c", PROGRAM, order]
        return subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).splitlines()

    assert run("pa") == ["0 0", "4 0"]
    assert run("ap") == ["4 1", "0 1"]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"backend": "aot_eager"}, "blocks one by one"), ({"mode": "reduce-overhead"}, "CUDA graphs")],
)
def test_what_cannot_be_served_is_exact_and_warns_once(options, words):
    model, twin = twins(products())
    with comet_warnings() as messages:
        comet.attach(call := torch.compile(model, **options))
        for _ in range(17):
            found = gradient(model, X, call)
    assert noise(found, gradient(twin, X)) < 1e-10
    assert len(messages) == 1
    assert words in messages[0]


def test_a_block_that_uses_cuda_graphs_is_warned_of():
    model = products()
    model[1] = torch.compile(products(), mode="reduce-overhead")
    comet.attach(model)
    with pytest.warns(UserWarning, match="uses CUDA graphs is not compressed"):
        gradient(model, X)


def test_recompute_within_a_graph_is_an_error():
    model = gated()
    with pytest.raises(ValueError, match="within a compiled graph"):
        comet.attach(torch.compile(model), budget=1, recompute=list(model))
    comet.attach(model, budget=1, recompute=list(model))
    with pytest.raises(ValueError, match="within a compiled graph"):
        torch.compile(model)(X)


@pytest.mark.slow
def test_the_example():
    assert run_example("compiled.py")["compressor"].report().ratio > 8
