"""Distils an int3 SmolLM2-135M from its float self, on text that the float model writes."""

import copy

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import tsquant

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_text(teacher, count, length):
    """Samples token ids from the teacher, starting at random tokens. Your own text works too."""
    tsquant.quantize_(writer := copy.deepcopy(teacher))  # An int8 copy writes much faster.
    tsquant.optimize_(writer)
    starts = torch.randint(teacher.config.vocab_size, (count, 1), device=teacher.device)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    lengths = {"min_length": length, "max_length": length}
    return torch.cat(
        [
            writer.generate(ids, attention_mask=torch.ones_like(ids), **sampling, **lengths)
            for ids in starts.split(64)
        ]
    )


def calibrate(teacher, calibration="self"):
    """Returns the student, which starts with the codes and scales that calibration chooses."""
    student = copy.deepcopy(teacher)
    tsquant.quantize_(student, "int3", calibration=calibration, trainable=True)
    student.get_input_embeddings().requires_grad_(False)  # It is int8, and loses next to nothing.
    return student


def distill(student, teacher, steps=160, batch_size=2, length=256, learning_rate=3e-4):
    """Trains the student to predict what the teacher does, and returns the KL of each step."""
    settings = {"betas": (0.9, 0.95), "weight_decay": 0, "fused": True}
    optimizer = torch.optim.AdamW(student.parameters(), learning_rate, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    losses = []
    for ids in write_text(teacher, steps * batch_size, length).split(batch_size):
        with torch.no_grad():
            expected = teacher(ids, use_cache=False).logits.flatten(0, 1).log_softmax(-1)
        predicted = student(ids, use_cache=False).logits.flatten(0, 1).log_softmax(-1)
        loss = F.kl_div(predicted, expected, log_target=True, reduction="batchmean")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    teacher = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    student = calibrate(teacher)
    losses = torch.tensor(distill(student, teacher))
    print(f"The KL went from {losses[:20].mean():.3f} to {losses[-20:].mean():.3f}.")
    student.save_pretrained("smollm2-int3")
