"""Hugging Face's Trainer, peft and Accelerate."""

import json
import os
from unittest import mock

import pytest
import torch

import comet
from tests.integrations.common import comet_warnings, flat_gradient, has_probed, noise, run_example, twins

pytestmark = pytest.mark.usefixtures("without_tier")

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")
CompressionCallback = comet.integrations.transformers.CompressionCallback

TEXTS = torch.stack([(start + torch.arange(32)) % 128 for start in range(32)])


@pytest.fixture(autouse=True)
def fresh_accelerator(monkeypatch):
    """Accelerate keeps its precision for the whole process."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def trainer_of(directory, *callbacks, model=None, **options):
    defaults = {"max_steps": 4, "logging_steps": 2, "save_strategy": "no", "learning_rate": 3e-3}
    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **defaults | options,
    )
    dataset = [{"input_ids": text, "labels": text} for text in TEXTS]
    return transformers.Trainer(model or llama(), arguments, train_dataset=dataset, callbacks=list(callbacks))


class Recorder(transformers.TrainerCallback):
    """It is ahead of the user's callbacks in the list, as the Trainer's loggers are."""

    def __init__(self):
        self.logs, self.gradients = [], []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append(flat_gradient(model))


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2, "bf16": True}], ids=["plain", "accumulation-bf16"]
)
def test_it_compresses_probes_and_logs(tmp_path, options):
    options = options | {"learning_rate": 0.0, "max_grad_norm": 0.0, "max_steps": 8}
    callback, ours, plain = CompressionCallback(verify=True), Recorder(), Recorder()
    trainer = trainer_of(tmp_path, ours, callback, **options)
    with comet_warnings() as messages:
        trainer.train()
    trainer_of(tmp_path, plain, **options).train()
    assert all(1e-4 < noise(*pair) < 0.12 for pair in zip(ours.gradients, plain.gradients, strict=True))
    assert has_probed(callback.compressor)
    for logs in (ours.logs, trainer.state.log_history):
        assert [entry["comet/ratio"] > 3 for entry in logs if "loss" in entry] == [True] * 4
        assert 0 < logs[3]["comet/noise"] < 0.1
    assert not messages
    comet.attach(trainer.model)  # which raises if the callback is attached still


@pytest.mark.parametrize("restore", [False, True])
def test_a_resumed_run_goes_on_from_the_policys_state(tmp_path, restore):
    options = {"save_strategy": "steps", "save_steps": 2, "restore_callback_states_from_checkpoint": restore}
    first, second = CompressionCallback(comet.policies.COMET), CompressionCallback(comet.policies.COMET)
    trainer_of(tmp_path, first, **options).train()
    saved = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())
    saved = saved["stateful_callbacks"]["CometState"]["compressor"]
    assert (saved["policy"], saved["steps"]) == ("COMET", 2)

    class AtTheStart(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.found = second.compressor.state_dict()

    trainer_of(tmp_path, second, start := AtTheStart(), **options).train(str(tmp_path / "checkpoint-2"))
    assert json.loads(json.dumps(start.found)) == saved
    assert second.compressor.report().to_dict()["steps"] == 4
    assert "has not stepped" not in str(second.compressor.report())


def test_a_checkpoint_without_state_and_a_run_that_raised(tmp_path):
    class FailsOnce(transformers.TrainerCallback):
        failed = False

        def on_step_end(self, *args, **kwargs):
            if not self.failed:
                self.failed = True
                raise KeyboardInterrupt

    trainer_of(tmp_path, max_steps=1, save_strategy="steps", save_steps=1).train()
    trainer = trainer_of(tmp_path, FailsOnce(), max_steps=3, save_strategy="steps", save_steps=3)
    trainer.add_callback(callback := CompressionCallback())
    with pytest.raises(KeyboardInterrupt):
        trainer.train(str(tmp_path / "checkpoint-1"))
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert callback.compressor.report().to_dict()["steps"] == 2
    assert "GradientNoise" in (tmp_path / "checkpoint-3" / "trainer_state.json").read_text()


def test_gradient_checkpointing(tmp_path):
    callback = CompressionCallback()
    trainer_of(tmp_path, callback, max_steps=2, gradient_checkpointing=True).train()
    sites = callback.compressor.report().sites
    assert [site["form"] for site in sites if "checkpoint.input" in site["readers"]] == ["values"] * 2


@pytest.mark.parametrize("autocast", [False, True])
def test_lora(autocast):
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model, plain = twins(peft.get_peft_model(llama(), config))
    compressor = comet.attach(model)
    for step in range(4):
        for m in (model, plain):
            m.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = m(input_ids=TEXTS[step::8], labels=TEXTS[step::8]).loss
            loss.backward()
        assert 0 < noise(flat_gradient(model), flat_gradient(plain)) < 0.1
    report = compressor.report()
    assert report.ratio > 3
    assert has_probed(compressor)
    casts = [site for site in report.sites if site["form"] == "cast again" and "lora" not in site["module"]]
    # All seven of each layer, less the first layer's q, k and v, whose input needs no gradient; and the head.
    assert len(casts) == (12 if autocast else 0)
    assert sum(site["stored_bytes"] for site in casts) == 0


def test_recompute_without_a_budget_is_refused_at_once():
    with pytest.raises(ValueError, match="only to meet a budget"):
        CompressionCallback(recompute="model.layers.*")


@pytest.mark.parametrize("policy", ["COMET", comet.policies.GradientNoise])
def test_a_wrong_policy_is_refused_at_once(policy):
    with pytest.raises(TypeError, match="policy must be"):
        CompressionCallback(policy)


def test_the_trainer_example():
    assert run_example("huggingface_trainer.py")["compression"].compressor.report().ratio > 3


def test_the_accelerate_example(tmp_path):
    names = run_example("accelerate_loop.py")
    compressor, accelerator = names["compressor"], names["accelerator"]
    assert compressor.report().ratio > 4
    assert has_probed(compressor)
    assert names["losses"][-1] < 0.8 * names["losses"][0]
    accelerator.save_state(tmp_path)
    accelerator.backward(names["model"](names["x"]).sum())
    accelerator.load_state(tmp_path)
    assert compressor.state_dict()["steps"] == 16


def test_a_budget_and_blocks_to_recompute(tmp_path):
    options = {"learning_rate": 0.0, "max_grad_norm": 0.0}
    callback, ours, plain = (
        CompressionCallback(budget="90kB", recompute="model.layers"),
        Recorder(),
        Recorder(),
    )
    with comet_warnings() as warned:
        trainer_of(tmp_path, ours, callback, **options).train()
    trainer_of(tmp_path, plain, **options).train()
    report = callback.compressor.report()
    assert not warned
    assert report.stored_bytes <= report.budget == 90_000
    assert report.to_dict()["recomputed_bytes"] > 0
    assert max(map(noise, ours.gradients, plain.gradients)) < 0.1


def test_a_wrong_budget_is_refused_before_training_starts():
    with pytest.raises(ValueError, match="budget must be"):
        CompressionCallback(budget="lots")


@pytest.mark.filterwarnings("ignore:comet.*budget")
@pytest.mark.parametrize("has_prefix", [False, True])
def test_a_recomputed_layer_writes_to_the_key_value_cache_once(has_prefix):
    def run(model):
        with torch.no_grad():
            cache = model(TEXTS[:4], use_cache=True).past_key_values if has_prefix else None
        output = model(TEXTS[4:8], labels=TEXTS[4:8], use_cache=True, past_key_values=cache)
        output.loss.backward()
        return flat_gradient(model), [layer.keys for layer in output.past_key_values.layers]

    model, plain = twins(llama())
    compressor = comet.attach(
        model, comet.policies.FixedBound(abs_error=0), budget=0, recompute="model.layers"
    )
    (ours, our_keys), (exact, keys) = run(model), run(plain)
    assert compressor.report().to_dict()["recomputed_bytes"] > 0
    assert noise(ours, exact) < 1e-6
    assert "use_cache=False" in str(compressor.report())
    assert all(map(torch.equal, our_keys, keys))


@pytest.mark.slow
@mock.patch.dict(os.environ)  # the Trainer leaves its choice of compiler there
def test_the_trainers_torch_compile(tmp_path):
    options = {"learning_rate": 0.0, "max_grad_norm": 0.0}
    callback, ours, plain = CompressionCallback(), Recorder(), Recorder()
    with comet_warnings() as warned:
        trainer_of(tmp_path, ours, callback, torch_compile=True, **options).train()
    report = callback.compressor.report()
    assert not warned
    assert report.ratio > 3
    assert any(site["readers"] == ["CompiledFunction.tensors"] and site["bound"] for site in report.sites)
    with mock.patch.dict(os.environ, ACCELERATE_DYNAMO_BACKEND="no"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        trainer_of(tmp_path, plain, **options).train()
    assert 0 < max(map(noise, ours.gradients, plain.gradients)) < 0.1


def test_the_callback_offloads(tmp_path):
    callback = CompressionCallback(offload=tmp_path, offload_budget="1GiB")
    with comet_warnings() as messages:
        trainer_of(tmp_path, callback, max_steps=8).train()
    report = callback.compressor.report()
    assert report.ratio > 5 and report.offloaded_bytes > 0.7 * report.stored_bytes and not messages


def test_a_compiled_model_keeps_its_own_checkpointing(tmp_path):
    options = {
        "gradient_checkpointing": True,
        "torch_compile": True,
        "torch_compile_backend": "eager",
        "max_steps": 1,
    }
    with comet_warnings() as messages, mock.patch.dict(os.environ):
        (trainer := trainer_of(tmp_path, CompressionCallback(budget="1GiB"), **options)).train()
    assert trainer.model.is_gradient_checkpointing and "unless the model is compiled" in messages[0]
