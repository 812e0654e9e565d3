"""Fails plainly if a private name of torch's goes, or changes its meaning."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import comet
from comet import internals
from comet.internals import call_stack, dynamo, nn_module


def test_storage_users_counts_tensors():
    x = torch.ones(4)
    assert internals.storage_users(x) == 1
    alias, view = x.detach(), x[1:]
    assert internals.storage_users(alias) == 3
    assert internals.viewed(view) is x
    del x, view
    assert internals.storage_users(alias) == 1, "a detached tensor must not keep its source alive"
    assert internals.is_plain(alias)
    assert internals.storage_key(alias.untyped_storage()) == internals.storage_key(
        alias[1:].untyped_storage()
    )


def test_a_detached_tensor_shares_the_version():
    x = torch.ones(4)
    alias = x.detach()
    x.add_(1)
    assert internals.version(alias) == 1


def test_a_node_shows_what_a_hook_packed_and_its_arguments():
    def pack(tensor):
        return "packed"

    number = internals.next_sequence_number()
    assert internals.active_pack_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(pack, print):
        assert internals.active_pack_hook() is pack
        node = torch.ones(3, requires_grad=True).softmax(0).grad_fn
    assert internals.sequence_number(node) == number
    assert internals.slots_of(type(node)) == ("result",)
    assert internals.saved_in(node, "result") == ["packed"]
    assert internals.argument_reader(type(node), "absent|dim")(node) == 0
    assert internals.function_of(node) is None


def test_a_backward_pass_shows_itself():
    seen = []

    def hook(gradients):
        seen.extend([internals.backward_id() >= 0, internals.running_node().name()])
        internals.after_backward(lambda: seen.append("ended"))

    loss = torch.ones((), requires_grad=True).sin()
    loss.grad_fn.register_prehook(hook)
    loss.backward()
    assert seen == [True, "SinBackward0", "ended"]
    assert internals.backward_id() == -1


def test_a_call_can_be_overridden_and_shows_on_the_stack():
    inner = nn.Identity()
    outer = nn.Sequential(inner)
    nn_module.set_call_override(inner, lambda x: list(call_stack.running_modules(call_stack.frame_at(0))))
    assert outer(0) == [inner, outer]
    assert nn_module.plain_call(inner)(7) == copy.deepcopy(outer)(7) == 7


def test_cross_entropy_shows_as_the_caller_and_forward_mode_shows_itself():
    callers = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: callers.append(call_stack.frame_at(1).f_code), print
    ):
        nn.functional.cross_entropy(torch.ones(1, 2, requires_grad=True), torch.tensor([0]))
    assert callers and set(callers) == {call_stack.CROSS_ENTROPY}
    with torch.autograd.forward_ad.dual_level():
        assert internals.in_forward_mode()
    assert not internals.in_forward_mode() and not internals.is_running_a_node()


def test_transforms_forbid_hooks():
    allowed = []
    torch.func.grad(lambda x: allowed.append(internals.hooks_allowed()) or x)(torch.ones(()))
    assert (allowed, internals.hooks_allowed()) == ([False], True)


def test_a_compiled_function_is_recognised():
    node = torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(3, requires_grad=True)).grad_fn
    function = internals.function_of(node)
    assert dynamo.is_compiled(function)
    assert not dynamo.is_compiled(torch.autograd.Function)


@pytest.mark.parametrize("name", ["_storage_Use_Count", "_current_graph_task_id", "_current_autograd_node"])
def test_attach_names_a_private_function_that_is_missing(monkeypatch, name):
    monkeypatch.delattr(torch._C, name)
    with pytest.raises(RuntimeError, match=f"torch._C.{name} is missing"):
        comet.attach(nn.Linear(2, 2))


def test_attach_notices_a_changed_meaning(monkeypatch):
    count = internals.use_count
    monkeypatch.setattr(internals, "use_count", lambda key: count(key) - 1)
    with pytest.raises(RuntimeError, match="use count"):
        comet.attach(nn.Linear(2, 2))


def test_attach_notices_a_node_without_an_argument_that_a_rule_reads(monkeypatch):
    monkeypatch.setattr(torch._C._functions, "HardtanhBackward0", torch._C._functions.ReluBackward0)
    with pytest.raises(RuntimeError, match="HardtanhBackward0 has no _saved_min_val"):
        comet.attach(nn.Linear(2, 2))


def test_attach_notices_a_node_without_an_argument_that_a_derivation_reads(monkeypatch):
    monkeypatch.setattr(torch._C._functions, "GeluBackward0", torch._C._functions.SiluBackward0)
    with pytest.raises(RuntimeError, match="GeluBackward0 has no _saved_approximate"):
        comet.attach(nn.Linear(2, 2))


def test_the_codec_works_on_a_torch_that_attach_refuses():
    program = """
import torch
del torch._C._storage_Use_Count, torch._C._dynamo.eval_frame._FrameAction
torch._C._functions.GeluBackward0 = type("GeluBackward0", (), {})
import comet
print(comet.decompress(comet.compress(torch.ones(3), abs_error=0.1)).tolist())
comet.attach(torch.nn.Linear(2, 2))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[1.0, 1.0, 1.0]\n"
    assert "_FrameAction.SKIP is missing; torch._C._storage_Use_Count is missing" in done.stderr
