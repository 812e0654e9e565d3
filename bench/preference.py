"""The convergence task that TRL's DPOTrainer runs. A preference loss's gradient is a small difference."""

import tempfile
from pathlib import Path

import torch
from tasks import Outcome, PolicyMaker, pretrained_gpt2, split_text

import comet
from comet.optional import require

PROMPT, ANSWER, BATCH, TESTS = 12, 20, 4, 96


def pairs(tokens: torch.Tensor, count: int, generator: torch.Generator) -> list[tuple[list[int], ...]]:
    """The chosen answer is how the text goes on. The rejected one has two adjacent tokens swapped."""
    windows = tokens.unfold(0, PROMPT + ANSWER, 1)
    found = []
    for window in windows[torch.randint(len(windows), (count,), generator=generator)].tolist():
        prompt, chosen = window[:PROMPT], window[PROMPT:]
        at = int(torch.randint(1, ANSWER - 2, (), generator=generator))
        found.append((prompt, chosen, [*chosen[:at], chosen[at + 1], chosen[at], *chosen[at + 2 :]]))
    return found


def dpo(text: Path, generator: torch.Generator, steps: int, policy: PolicyMaker | None) -> Outcome:
    """distilgpt2 with LoRA. All seeds are scored on the same pairs, from the text's last tenth."""
    trl, peft, datasets, transformers = (
        require(n, "bench") for n in ("trl", "peft", "datasets", "transformers")
    )
    model, tokenizer, tokens = pretrained_gpt2(text)
    tokenizer.pad_token = tokenizer.eos_token
    train, held_out = split_text(tokens, PROMPT + ANSWER)
    sizes: list[tuple[int, int]] = []
    callbacks = []

    def dataset(found: list[tuple[list[int], ...]]) -> object:
        keys = "prompt", "chosen", "rejected"
        rows = [dict(zip(keys, map(tokenizer.decode, pair), strict=True)) for pair in found]
        return datasets.Dataset.from_list(rows)

    class CountBytes(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            report = callbacks[0].compressor.report()
            sizes.append((report.raw_bytes, report.stored_bytes))

    if policy is not None:
        callbacks += [comet.integrations.transformers.CompressionCallback(policy), CountBytes()]
    with tempfile.TemporaryDirectory() as directory:
        arguments = trl.DPOConfig(
            directory,
            seed=generator.initial_seed(),
            per_device_train_batch_size=BATCH,
            max_steps=steps,
            learning_rate=2e-3,
            lr_scheduler_type="cosine",
            warmup_steps=steps // 10,
            logging_steps=1,
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trl.DPOTrainer(
            model,
            args=arguments,
            train_dataset=dataset(pairs(train, steps * BATCH, generator)),
            eval_dataset=dataset(pairs(held_out, TESTS, torch.Generator().manual_seed(0))),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True),
            callbacks=callbacks,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        scores = trainer.evaluate()
    return Outcome(scores["eval_loss"], sizes, losses, {"reward margin": scores["eval_rewards/margins"]})
