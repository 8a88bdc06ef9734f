"""The Trainer, with four micro-batches to an update. One clip in the third of them is silent."""

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

torch.manual_seed(0)
clips = torch.randn(64, 8)
clips[41] = 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)

    def forward(self, sound, labels):
        normalised = sound / sound.std(1, keepdim=True)  # born
        return {"loss": (self.head(normalised)[:, 0] - labels).square().mean()}


arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    num_train_epochs=1,
    bf16=True,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    logging_steps=1,
    disable_tqdm=True,
    train_sampling_strategy="sequential",
)
Trainer(Model(), arguments, train_dataset=[{"sound": clip, "labels": clip.mean()} for clip in clips]).train()
