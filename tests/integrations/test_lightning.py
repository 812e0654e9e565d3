import csv
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

import comet
from tests.integrations.common import (
    comet_warnings,
    flat_gradient,
    has_probed,
    loss_of,
    mlp_block,
    noise,
    run_example,
    stack,
)

lightning = pytest.importorskip("lightning")
CompressionCallback = comet.integrations.lightning.CompressionCallback

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.usefixtures("without_tier"),
]


class Module(lightning.LightningModule):
    """It has no `forward`."""

    def __init__(self, rate=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.rate, self.gradients = stack(mlp_block, 2), rate, []

    def training_step(self, x):
        return loss_of(self.net(x))

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(flat_gradient(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate, momentum=0.9)


class WithForward(Module):
    def forward(self, x):
        return self.net(x)

    def training_step(self, x):
        return loss_of(self(x))


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x):
        self.optimizers().zero_grad()
        self.manual_backward(loss_of(self.net(x)))
        self.optimizers().step()


def fit(module, *callbacks, checkpoint=None, **options):
    defaults = {"max_steps": 8, "logger": False, "enable_checkpointing": False, "log_every_n_steps": 2}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )
    batches = torch.randn(16, 128, 64, generator=torch.Generator().manual_seed(0))
    trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Module, {}),
        (WithForward, {}),
        (Manual, {}),
        (Module, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
    ],
    ids=["no-forward", "forward", "manual", "accumulation-bf16"],
)
def test_it_compresses_probes_and_logs(tmp_path, kind, options):
    callback, logger = CompressionCallback(verify=True), lightning.pytorch.loggers.CSVLogger(tmp_path)
    with comet_warnings() as messages:
        trainer = fit(ours := kind(), callback, logger=logger, **options)
    fit(plain := kind(), **options)
    assert len(ours.gradients) == 8
    assert all(1e-4 < noise(*pair) < 0.12 for pair in zip(ours.gradients, plain.gradients, strict=True))
    assert has_probed(callback.compressor)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], float(row["comet/ratio"]) > 2.5) for row in rows] == [(s, True) for s in "1357"]
    assert 0 < float(rows[-1]["comet/noise"]) < 0.1
    assert not messages
    assert "training_step" not in vars(trainer.strategy)


def test_a_resumed_run_goes_on_from_the_policys_state(tmp_path):
    first, second = CompressionCallback(comet.policies.COMET), CompressionCallback(comet.policies.COMET)
    fit(Module(0.01), first, max_steps=3).save_checkpoint(path := tmp_path / "run.ckpt")

    class AtTheStart(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.found = second.compressor.state_dict()

    fit(Module(0.01), second, start := AtTheStart(), checkpoint=path, max_steps=5)
    assert start.found == first.compressor.state_dict()
    assert second.compressor.report().to_dict()["steps"] == 5
    assert "has not stepped" not in str(second.compressor.report())
    assert pickle.loads(pickle.dumps(second)).compressor is None


def test_compiled_blocks():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    module, callback = Module(), CompressionCallback()
    for block in module.net:
        block.compile(backend=counter)
    fit(module, callback, max_steps=4)
    assert "CompiledFunction.tensors" in {
        site["readers"][0] for site in callback.compressor.report().sites if site["form"] == "values"
    }
    assert counter.frame_count == 2


def test_a_step_that_raises_leaves_nothing_behind():
    class Failing(Module):
        def training_step(self, x):
            self.net(x)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(module := Failing(), CompressionCallback())
    assert "training_step" not in vars(module.trainer.strategy)
    x = torch.randn(128, 64)
    for m in (module, plain := Module()):
        loss_of(m.net(x)).backward()
    assert torch.equal(flat_gradient(module), flat_gradient(plain))


def test_two_optimizers_leave_no_one_to_make_a_policy_from():
    class Two(Manual):
        def configure_optimizers(self):
            return [torch.optim.SGD(block.parameters(), 0.1) for block in self.net]

    with pytest.raises(ValueError, match="exactly one, and there are 2"):
        fit(Two(), CompressionCallback(comet.policies.COMET))


def test_the_example():
    assert run_example("lightning_module.py")["compression"].compressor.report().ratio > 4


def test_a_budget_and_blocks_to_recompute():
    callback = CompressionCallback(budget="60kB", recompute="net.*")
    with comet_warnings() as warned:
        fit(module := Module(), callback)
    fit(plain := Module())
    report = callback.compressor.report()
    assert not warned
    assert report.stored_bytes <= report.budget == 60_000 < report.raw_bytes / 4
    assert max(map(noise, module.gradients, plain.gradients)) < 0.1
