"""TRL's trainers, with their default losses, beside an untouched twin."""

import copy
import random
import statistics

import pytest
import torch

from tests.integrations.common import comet_warnings, noise, run_example
from tests.integrations.test_transformers import CompressionCallback, Recorder, fresh_accelerator, llama

trl, datasets, peft, tokenizers, transformers = map(
    pytest.importorskip, ("trl", "datasets", "peft", "tokenizers", "transformers")
)

__all__ = ["fresh_accelerator"]
STEPS = 14


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(128)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def texts(kind):
    generator = random.Random(0)

    def numbers(count):
        return "".join(f"{generator.randrange(2, 128)} " for _ in range(count))

    if kind == "SFT":
        return [{"text": numbers(48)} for _ in range(4 * STEPS)]
    if kind == "GRPO":
        return [{"prompt": numbers(24)} for _ in range(4 * STEPS)]
    return [
        {"prompt": numbers(8), "chosen": (start := numbers(48)) + numbers(1), "rejected": start + numbers(1)}
        for _ in range(4 * STEPS)
    ]


def train(kind, directory, lora, checkpointing, *callbacks):
    """The weights stay as they are, so that two runs see the same gradients. None leaves TRL's
    `checkpointing`.
    """
    model = llama()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))
    arguments = getattr(trl, f"{kind}Config")(
        directory,
        per_device_train_batch_size=4,
        max_steps=STEPS,
        learning_rate=0.0,
        max_grad_norm=0.0,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **{} if checkpointing is None else {"gradient_checkpointing": checkpointing},
        **{"num_generations": 4, "max_completion_length": 16} if kind == "GRPO" else {},
    )
    reference = {"ref_model": copy.deepcopy(model)} if kind == "DPO" and not lora else {}
    if kind == "GRPO":
        reference = {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
    recorder, dataset = Recorder(), datasets.Dataset.from_list(texts(kind))
    options = {"args": arguments, "train_dataset": dataset, "processing_class": tokenizer()}
    getattr(trl, f"{kind}Trainer")(model, **reference, **options, callbacks=[recorder, *callbacks]).train()
    return recorder.gradients


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_memory_is_saved_and_the_noise_is_held_and_known(tmp_path, kind, lora, checkpointing):
    callback = CompressionCallback(seed=0)
    with comet_warnings() as messages:
        lossy = train(kind, tmp_path, lora, checkpointing, callback)
    noises = list(map(noise, lossy, train(kind, tmp_path, lora, checkpointing)))
    report, settled = callback.compressor.report(), statistics.mean(noises[-5:])
    assert sum(each > 0.5 for each in noises) <= 3
    assert 0 < settled < 0.1
    assert 1 / 3 < report.noise / settled < 3
    assert report.ratio > (1.5 if checkpointing else 3)
    advice = [message for message in messages if "gradient noise was" not in message]
    assert ["checkpointing is on" in message for message in advice] == [True] * checkpointing


@pytest.mark.parametrize("budget", ["1GiB", "tight"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_a_budget_takes_over_the_checkpointing_that_is_on_by_default(tmp_path, kind, budget):
    class Watching(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            assert args.gradient_checkpointing and not model.is_gradient_checkpointing
            self.model = model

    callback, watching = CompressionCallback(budget=50_000 if budget == "tight" else budget), Watching()
    with comet_warnings() as messages:
        ours = train(kind, tmp_path, True, None, callback, watching)
    noises, report = list(map(noise, ours, train(kind, tmp_path, True, None))), callback.compressor.report()
    assert watching.model.is_gradient_checkpointing, "it is given back"
    assert not any("checkpointing is on" in message for message in messages)
    if budget == "tight":
        assert max(noises) < 0.15 and report.to_dict()["recomputed_bytes"]
        assert report.stored_bytes - report.offloaded_bytes <= 50_000
    else:
        assert max(noises[-5:]) < 1e-10 and not report.to_dict()["recomputed_bytes"]


def test_the_example():
    torch.manual_seed(0)
    report = run_example("trl_dpo.py")["compression"].compressor.report()
    assert report.ratio > 2
    assert report.noise < 0.1
