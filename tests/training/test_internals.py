"""Fails plainly if a private name of torch's goes, or changes its meaning."""

import copy

import torch
from torch import nn

from comet.saved import internals


def test_storage_users_counts_tensors():
    x = torch.ones(4)
    assert internals.storage_users(x) == 1
    alias, view = x.detach(), x[1:]
    assert internals.storage_users(alias) == 3
    assert internals.base(view) is x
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
    assert internals.saved_argument(node, "absent", "dim") == 0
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
    internals.set_call_override(inner, lambda x: list(internals.running_modules(internals.caller())))
    assert outer(0) == [inner, outer]
    assert internals.plain_call(inner)(7) == copy.deepcopy(outer)(7) == 7


def test_cross_entropy_shows_as_the_caller_and_forward_mode_shows_itself():
    callers = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: callers.append(internals.caller().f_code), print):
        nn.functional.cross_entropy(torch.ones(1, 2, requires_grad=True), torch.tensor([0]))
    assert callers and all(map(internals.is_cross_entropy, callers))
    with torch.autograd.forward_ad.dual_level():
        assert internals.in_forward_mode()
    assert not internals.in_forward_mode() and not internals.is_running_a_node()


def test_transforms_forbid_hooks():
    allowed = []
    torch.func.grad(lambda x: allowed.append(internals.hooks_allowed()) or x)(torch.ones(()))
    assert (allowed, internals.hooks_allowed()) == ([False], True)


def test_a_compiled_function_shows_its_backward_graph():
    node = torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(3, requires_grad=True)).grad_fn
    function = internals.function_of(node)
    assert internals.is_compiled(function)
    assert torch.ops.aten.cos.default in [op.target for op in internals.backward_graph(function)[0].nodes]
