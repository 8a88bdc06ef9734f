"""voicebox-pytorch's own trainer, on a small unconditional model, as the reporter's was, and 1 s of each clip."""

import os
from pathlib import Path

import soundfile
import torch
import torchaudio
from voicebox_pytorch import ConditionalFlowMatcherWrapper, VoiceBox, VoiceBoxTrainer

from upstream.fixes import run_in_fp32

torch.manual_seed(0)
WIDTH, FRAMES = 128, 100


class Frames(torch.utils.data.Dataset):
    """Standardised log-mel frames. The library's own front ends download a vocoder."""

    def __init__(self, folder):
        to_mel = torchaudio.transforms.MelSpectrogram(n_fft=1024, hop_length=160, n_mels=WIDTH)
        sounds = (soundfile.read(path, dtype="float32")[0] for path in sorted(folder.rglob("*.flac")))
        self.clips = [(to_mel(torch.from_numpy(sound)) + 1e-5).log().T for sound in sounds]
        self.spread, self.mean = torch.std_mean(torch.cat(self.clips), 0)

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        start = torch.randint(len(self.clips[index]) - FRAMES, ())
        return (self.clips[index][start : start + FRAMES] - self.mean) / self.spread


model = VoiceBox(dim=WIDTH, depth=2, heads=2, condition_on_text=False)
if os.environ["VARIANT"] == "fixed":
    for module in model.modules():
        if hasattr(module, "attend"):
            module.attend.scale = None  # the usual factor
    run_in_fp32(model, r"layers\.\d+\.5$")
updates = int(os.environ["UPDATES"])
VoiceBoxTrainer(
    ConditionalFlowMatcherWrapper(model),
    dataset=Frames(Path(os.environ["SPEECH"])),
    batch_size=4,
    lr=float(os.environ["RATE"]),
    num_train_steps=updates,
    num_warmup_steps=updates,
    accelerate_kwargs={"mixed_precision": "fp16"},
).train()
