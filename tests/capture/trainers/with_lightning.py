"""Lightning, whose step runs in the optimizer's closure and calls no `forward` of its own module."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
clips = [{"id": f"utt{number}", "sound": torch.randn(8) * (number != 22)} for number in range(40)]


class Enhancer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.filter = nn.Linear(8, 8, bias=False)

    def training_step(self, batch, number):
        magnitude = self.filter(batch["sound"]).square().sum(1).sqrt()  # born
        self.log("train_loss", loss := (magnitude - 1).square().mean(), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


ranks = {"strategy": "ddp", "devices": 2, "accelerator": "cpu"} if "ddp" in sys.argv else {}
trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1, enable_checkpointing=False, log_every_n_steps=1, **ranks)
trainer.fit(model := Enhancer(), DataLoader(clips, batch_size=4, num_workers=0 if ranks else 1))
torch.save(model.filter.weight, f"weight-{trainer.global_rank}.pt")  # the ranks' prints would be mixed up
