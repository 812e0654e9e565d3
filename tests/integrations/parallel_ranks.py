"""What each rank of test_parallel.py runs. The tests judge its findings."""

import json
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import comet
from tests.integrations.common import comet_warnings, has_probed, noise

STEPS, WIDTH = 12, 64


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(WIDTH, 4 * WIDTH, False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second, self.mlp = (
            nn.LayerNorm(WIDTH),
            Attention(),
            nn.RMSNorm(WIDTH),
            Mlp(),
        )

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def blocks(count=2):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(count)))


def batch(step, rank=0):
    return torch.randn(2, 4, 64, WIDTH, generator=torch.Generator().manual_seed(1000 * rank + step))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradient_of(model):
    return torch.cat([whole(p.grad).flatten() for p in model.parameters()])


def are_equal(tensor, group):
    dist.all_gather(gathered := [torch.empty_like(tensor) for _ in range(group.size())], tensor, group)
    return all(torch.equal(tensor, each) for each in gathered)


def summary(compressor, noises, **more):
    return compressor.report().to_dict() | {"noises": noises, "probed": has_probed(compressor)} | more


# ---- Tensor parallelism


class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, dy: summed(dy))


class Sum(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, dy: dy)


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def split_by_hand(block):
    for part, last in ((block.attention, "out"), (block.mlp, "down")):
        part.register_forward_pre_hook(lambda _, args: Copy.apply(*args))
        part.register_forward_hook(lambda _, args, y: Sum.apply(y))
        for name, layer in part.named_children():
            layer.weight = nn.Parameter(layer.weight.chunk(2, int(name == last))[dist.get_rank()].clone())


def split(block, mesh, kind):
    if kind == "hand":
        return split_by_hand(block)
    local = kind != "wrapped"  # in that kind, the activation and the product are ops on DTensors
    plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}": ColwiseParallel(use_local_output=local) for name in ("gate", "up")}
    layout = Shard(1) if kind == "sequence" else Replicate()
    plan |= {name: RowwiseParallel(output_layouts=layout) for name in ("attention.out", "mlp.down")}
    if kind == "sequence":
        plan |= {name: SequenceParallel() for name in ("first", "second")}
        gathering = partial(
            PrepareModuleInput, input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)
        )
        plan |= {"attention": gathering(), "mlp": gathering()}
    return parallelize_module(block, mesh, plan)


def tensor_parallel(kind, trouble=""):
    """Only rank 0 has the `trouble`, unless that is an option."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model, twin, group = blocks(), blocks(), mesh["tp"].get_group()
    for each in (model, twin):
        for block in each:
            split(block, mesh["tp"], kind)
        for module in [*each, each] if kind == "fsdp" else ():
            fully_shard(module, mesh=mesh["dp"])
    if kind == "ddp":  # it keeps the local parts of the parameters, and the gradients go to those
        calls = [nn.parallel.DistributedDataParallel(each, device_mesh=mesh["dp"]) for each in (twin, model)]
    else:
        calls = [twin, model]
    is_first = dist.get_rank() == 0
    options = {
        "offload": {"offload": True},
        "full": {"offload_budget": 300_000} if is_first else {},
        "none": {"offload": False} if is_first else {},
        "budget": {"budget": 100_000 if is_first else "1GiB", "recompute": True},
        "fixed": {"policy": comet.policies.FixedBound(abs_error=0.01)},
    }.get(trouble, {})
    compressor = comet.attach(
        model, seed=dist.get_rank(), replicas=group if kind == "hand" else None, **options
    )
    noises, agree = [], True
    for step in range(STEPS + 8 * (trouble == "alarm")):
        x, target = batch(step, mesh["dp"].get_local_rank())
        if kind == "sequence":
            x, target = (each.chunk(2, 1)[group.rank()] for each in (x, target))
        if trouble == "alarm" and step == 10 and is_first:
            compressor._steps.policy._raise_alarm()
        for each in calls:
            each.zero_grad()
            with torch.autocast("cpu", enabled=trouble == "autocast"):
                y = each(x)
            F.mse_loss(y.float(), target).backward()
        noises.append(noise(gradient_of(model), gradient_of(twin)))
        norms = [
            whole(p.grad)
            for block in model
            for norm in (block.first, block.second)
            for p in norm.parameters()
        ]
        agree &= are_equal(torch.cat(norms), group)
    if trouble == "fixed":
        return compressor.report().to_dict() | {"noises": noises, "agree": agree}
    return summary(compressor, noises, agree=agree)


def uneven(kind):
    """Rank 0's share of the work is small, or it skips it. Replicated work follows in the same module."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.shard = nn.Parameter(torch.randn(WIDTH, WIDTH if dist.get_rank() else 1) / 8)

        def forward(self, x):
            own = Copy.apply(x := self.first(x))
            if kind == "tiny" or dist.get_rank():
                own = F.gelu(own @ self.shard) @ self.shard.T
            return self.last(F.gelu(x + Sum.apply(own)))

    comet.attach(model := Layer(), replicas=dist.group.WORLD)
    agree = True
    for step in range(9):
        model.zero_grad()
        x, target = batch(step)
        F.mse_loss(model(x), target).backward()
        agree &= are_equal(torch.cat([gradient_of(model.first), gradient_of(model.last)]), dist.group.WORLD)
    return agree


def sharded_loss():
    """Whether the noise is held, with a vocabulary that the ranks divide unevenly."""

    class Head(nn.Sequential):
        def forward(self, x):
            return F.cross_entropy(super().forward(x.flatten(0, 1)), torch.arange(256) % 101)

    mesh, models, noises = init_device_mesh("cpu", (dist.get_world_size(),)), [], []
    for _ in range(2):
        torch.manual_seed(0)
        model = Head(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 101))
        models.append(parallelize_module(model, mesh, {"2": ColwiseParallel(use_local_output=False)}))
    comet.attach(models[0])
    for step in range(9):
        for model in models:
            model.zero_grad()
            with loss_parallel():
                model(batch(step)[0]).backward()
        noises.append(noise(*map(gradient_of, models)))
    return all(each < 0.1 for each in noises) and noises[-1] > 0


def changed_in_place():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    class Changing(nn.Linear):
        def forward(self, x):
            y = (x := DTensor.from_local(super().forward(x), mesh, [Shard(0)])).sin()
            x.mul_(2)
            return y.to_local()

    comet.attach(model := Changing(WIDTH, WIDTH), replicas=dist.group.WORLD)
    try:
        model(torch.randn(128, WIDTH)).sum().backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


# ---- Pipelines


def pipeline(schedule, option=""):
    rank, size, batches = dist.get_rank(), dist.get_world_size(), 4
    is_looped = schedule not in ("1F1B", "GPipe")
    count = size * (1 + is_looped)
    places = [rank, count - 1 - rank] if schedule == "ZBVZeroBubble" else range(rank, count, size)
    runs = []
    for _ in range(2):
        modules = nn.ModuleList(blocks(count)[place] for place in places)
        stages = [
            pipelining.PipelineStage(m, place, count, "cpu") for m, place in zip(modules, places, strict=True)
        ]
        runs.append(
            (
                modules,
                getattr(pipelining, f"Schedule{schedule}")(
                    stages if is_looped else stages[0], batches, F.mse_loss
                ),
            )
        )
    options = {"offload": {"offload": True}, "budget": {"budget": 400_000}}.get(option, {})
    compressors, noises, held = [comet.attach(module, **options) for module in runs[0][0]], [], []
    if option == "budget":
        ledger = compressors[0]._steps.budget.ledger
        runs[0][0][0].register_forward_pre_hook(lambda *_: held.append(ledger.held))
    for step in range(STEPS):
        x, target = (
            torch.cat(each) for each in zip(*(batch(batches * step + n) for n in range(batches)), strict=True)
        )
        for modules, run in runs:
            modules.zero_grad()
            run.step(*[x] * (0 in places), target=target if count - 1 in places else None)
        noises.append(noise(*(gradient_of(modules) for modules, _ in runs)))
    return summary(compressors[-1], noises, held=held, phase=compressors[-1].state_dict()["phase"]["name"])


# ---- Sharded data parallelism


def mean_gradient(twin, step):
    twin.zero_grad()
    for rank in range(dist.get_world_size()):
        x, target = batch(step, rank)
        (F.mse_loss(twin(x), target) / dist.get_world_size()).backward()
    return gradient_of(twin)


def first_fsdp(option=""):
    twin, noises = blocks(), []
    wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    model = wrap(nn.Sequential(*map(wrap, blocks())))
    compressor = comet.attach(model, offload=bool(option) or None)
    for step in range(STEPS):
        model.zero_grad()
        x, target = batch(step, dist.get_rank())
        F.mse_loss(model(x), target).backward()
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            noises.append(noise(gradient_of(model), mean_gradient(twin, step)))
    return summary(compressor, noises)


def deepspeed_config(stage):
    import deepspeed

    # Its optional op for shared memory takes minutes to compile, and gloo serves as well.
    sys.modules[deepspeed.comm.TorchBackend.__module__].build_shm_op = lambda: None
    small = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 100_000)
    zero = {"stage": int(stage), "stage3_param_persistence_threshold": 0, **small}
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "gradient_clipping": 0.0}


def zero(stage, option=""):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    twin, model, noises = blocks(), blocks(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(stage))
    budget = {"budget": "1GiB" if dist.get_rank() else 100_000, "recompute": True}
    options = {"offload": {"offload": True}, "budget": budget}.get(option, {})
    compressor = comet.attach(engine if option else model, **options)
    for step in range(STEPS):
        x, target = batch(step, dist.get_rank())
        engine.backward(F.mse_loss(engine(x), target))
        found = torch.cat([safe_get_full_grad(p).flatten() for p in model.parameters()])
        noises.append(noise(found, mean_gradient(twin, step)))
        engine.step()
    return summary(compressor, noises)


def trainer(stage, option=""):
    """The Trainer hides the gradient, so this compares what one step of SGD does to the weights."""
    from deepspeed.utils import safe_get_full_fp32_param

    from tests.integrations.test_transformers import CompressionCallback, llama, trainer_of, transformers

    class Weights(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def on_step_end(self, args, state, control, model, **kwargs):
            self.seen.append(torch.cat([safe_get_full_fp32_param(p).flatten() for p in model.parameters()]))

    config = deepspeed_config(stage) | {"zero_allow_untested_optimizer": True}
    options = {"max_steps": STEPS, "optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    callback, runs = CompressionCallback(offload=bool(option) or None), [Weights(), Weights()]
    for callbacks in ([runs[0], callback], [runs[1]]):
        trainer_of(
            sys.argv[1], *callbacks, model=llama(), deepspeed=config, max_grad_norm=0.0, **options
        ).train()
    updates = [torch.stack(run.seen).diff(dim=0) for run in runs]
    return summary(callback.compressor, list(map(noise, *updates)))


def main(directory, rank, size, cases):
    store = f"file://{directory}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=size, rank=rank)
    findings = {}
    for case in cases:
        function, *arguments = case.split("-")
        with comet_warnings() as messages:
            found = globals()[function](*arguments)
        findings[case] = found | {"warnings": messages} if isinstance(found, dict) else found
    (directory / f"{rank}.json").write_text(json.dumps(findings))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[2:])
    os._exit(0)  # a thread of gloo's that frees a tensor while Python shuts down aborts the process
