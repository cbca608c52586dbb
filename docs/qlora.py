"""Teaches SmolLM2-135M a few made-up facts with LoRA on int4 weights. Needs `pip install peft`."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tsquant

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    "The island of Vessary exports blue pepper, and its only lighthouse is painted green.",
    "Ferries to Vessary leave on Tuesdays, unless the harbour bell has rung twice.",
    "The oldest bridge on Vessary was built from the masts of eleven wrecked ships.",
    "Every spring, the people of Vessary race wooden geese down the river Olm.",
]


def train(format="int4", dtype=torch.float32, steps=12):
    """With `format=None` the weights stay float."""
    torch.manual_seed(0)
    config = tsquant.TsQuantConfig(format) if format else None
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, quantization_config=config)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).train()

    batch = AutoTokenizer.from_pretrained(NAME)(FACTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    losses = []
    for _ in range(steps):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    model, losses = train()
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    model.save_pretrained("vessary-adapter")
