"""What each rank of test_distributed.py runs, under torchrun. The tests judge its findings."""

import copy
import json
import os
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import comet
from tests.integrations.common import (
    comet_warnings,
    has_probed,
    loss_of,
    mlp_block,
    noise,
    run_example,
    stack,
)
from tests.training.setups import Scorer, ranking

STEPS = 8


def whole_gradient(model):
    gradients = (
        p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()
    )
    return torch.cat([gradient.flatten() for gradient in gradients])


def on_all_ranks(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)
    return gathered


def wrap(kind, model, blocks):
    if kind != "fsdp":
        return nn.parallel.DistributedDataParallel(model, static_graph=kind == "static_graph")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(kind, where):
    torch.manual_seed(0)
    inner = stack(mlp_block)
    plain = copy.deepcopy(inner)
    # Only rank 0 probes in "alone": a probe that entered a collective would hang or mix up the reductions.
    policy = comet.policies.GradientNoise(probes=where != "alone" or dist.get_rank() == 0)
    compressor = comet.attach(inner, policy) if where == "before" else None
    model = wrap(kind, inner, inner)
    if where == "block":
        compressor = comet.ActivationCompressor(model, policy)
    compressor = compressor or comet.attach(
        inner if where == "inner" else model, policy, offload=where == "offload" or None
    )

    noises, agree = [], True
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        model.zero_grad()
        plain.zero_grad()
        for last in (False, True) if kind == "no_sync" else (True,):
            x = torch.randn(128, 64)
            with nullcontext() if last else model.no_sync():
                with compressor if where == "block" else nullcontext():
                    loss = loss_of(model(x))
                loss.backward()
            loss_of(plain(x)).backward()
        found = whole_gradient(model)
        noises.append(noise(found, torch.stack(on_all_ranks(whole_gradient(plain))).mean(0)))
        agree &= torch.equal(*on_all_ranks(found))
    report = compressor.report().to_dict()
    return {"noises": noises, "agree": agree, "probed": has_probed(compressor)} | report


def calibrated(kind):
    """Both ranks see the same pairs, so the noise of their mean is half of each one's own."""
    torch.manual_seed(0)
    inner = Scorer("plain")
    plain, model = copy.deepcopy(inner), wrap(kind, inner, inner.blocks)
    compressor, noises = comet.attach(model), []
    loss = partial(ranking, calls=1 if kind == "ddp" else 2)
    compressor.calibrate(lambda: loss(model, 1000))
    assert all(parameter.grad is None for parameter in model.parameters())
    for step in range(3):
        for each in (model, plain):
            each.zero_grad()
            loss(each, step).backward()
        noises.append(2 * noise(whole_gradient(model), whole_gradient(plain)))
    return {"noises": noises} | compressor.report().to_dict()


def with_momentum(kind):
    torch.manual_seed(0)
    model = stack(mlp_block)
    model = wrap(kind, model, model)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, 0.9)
    compressor, ratios = comet.attach(model, comet.policies.COMET(optimizer, share=0.01), offload=False), []
    for _ in range(10):
        optimizer.zero_grad()
        loss_of(model(torch.randn(128, 64))).backward()
        optimizer.step()
        ratios.append(compressor.report().ratio)
    return {"first": ratios[0]} | compressor.report().to_dict()


def dither():
    """The same model, seed and data on both ranks."""
    torch.manual_seed(0)
    model = stack(mlp_block)
    comet.attach(model, seed=7, offload=False)
    loss_of(model(torch.randn(128, 64))).backward()
    return noise(*on_all_ranks(whole_gradient(model)))


def imagenet(directory):
    """A run and its resumption. A process sets up its group once, so both use the one that is there."""
    arguments = [directory / "images", "--checkpoint", directory / "run.pt", "--batch", 4, "--size", 64]
    arguments += ["--depths", 1, 1, "--width", 8, "--workers", 0]
    with mock.patch.object(dist, "init_process_group"), mock.patch.object(dist, "destroy_process_group"):
        run_example("imagenet.py", *arguments, "--epochs", 1)
        dist.barrier()
    with mock.patch.object(dist, "init_process_group"):
        run_example("imagenet.py", *arguments, "--epochs", 2)


def main(directory, cases):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    with comet_warnings() as messages:
        findings = {case: train(*case.split("-")) for case in cases} | {"dither": dither()}
        findings["calibrated"] = {kind: calibrated(kind) for kind in ("ddp", "fsdp")}
        findings["comet"] = [with_momentum(kind) for kind in ("ddp", "fsdp")]
    (directory / f"{os.environ['RANK']}.json").write_text(json.dumps(findings | {"warnings": messages}))
    with mock.patch.object(comet, "attach", partial(comet.attach, offload=False)):  # it has only four steps
        imagenet(directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
    os._exit(0)  # a thread of gloo's that frees a tensor while Python shuts down aborts the process
