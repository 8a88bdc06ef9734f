"""The Trainer with fp16=True, which it honours only where it sees a GPU."""

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(8, 8)

    def forward(self, sound, labels):
        hidden = self.front(sound)
        moments = hidden.mT @ hidden  # born
        return {"loss": (moments.float().abs().log1p().mean((1, 2)) - labels).square().mean()}


clips = [{"sound": torch.randn(20, 8) * (300 if number == 9 else 1), "labels": torch.ones(())} for number in range(16)]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    fp16=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(Model(), arguments, train_dataset=clips).train()
