"""Hugging Face's Trainer, with LoRA and bfloat16. The model is a small random Llama: no download."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import comet

config = LlamaConfig(
    vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=8, target_modules="all-linear"))
texts = [(start + torch.arange(32)) % 128 for start in range(32)]

compression = comet.integrations.transformers.CompressionCallback()
with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        per_device_train_batch_size=4,
        max_steps=10,
        learning_rate=1e-2,
        logging_steps=2,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    dataset = [{"input_ids": text, "labels": text} for text in texts]
    Trainer(model, arguments, train_dataset=dataset, callbacks=[compression]).train()
print(compression.compressor.report())
