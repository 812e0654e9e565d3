"""TRL's DPOTrainer, with LoRA. The model is a small random Llama and the texts are numbers: no download."""

import random
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

import comet

words = Tokenizer(models.WordLevel({str(number): number for number in range(128)}, unk_token="0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
config = LlamaConfig(
    vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)


def numbers(count: int) -> str:
    return "".join(f"{random.randrange(2, 128)} " for _ in range(count))


# The two answers differ only in their last words, so the gradient is a small difference of large terms.
pairs = [
    {"prompt": numbers(8), "chosen": (start := numbers(32)) + numbers(2), "rejected": start + numbers(2)}
    for _ in range(48)
]

compression = comet.integrations.transformers.CompressionCallback()
with tempfile.TemporaryDirectory() as directory:
    arguments = DPOConfig(
        directory,
        per_device_train_batch_size=4,
        max_steps=12,
        learning_rate=1e-3,
        gradient_checkpointing=False,  # TRL's default is True, and comet works with both
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    DPOTrainer(
        LlamaForCausalLM(config),
        args=arguments,
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
        callbacks=[compression],
    ).train()
print(compression.compressor.report())
