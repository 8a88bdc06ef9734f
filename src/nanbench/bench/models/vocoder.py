"""Log-mel frames back to sound, with nothing to train or download."""

import torch
import torchaudio
from torch import Tensor

from nanbench.bench.models.features import FFT, HOP, WINDOW, mel_transform

_ITERATIONS = 32
_LOUDEST = 20  # far above any real frame; keeps an untrained model's output from overflowing exp


def griffin_lim(log_mel: Tensor, samples: int, floor: float) -> Tensor:
    """Turns (frames, bands) to (samples,), in fp32. The first phases come from torch's random state."""
    transform = mel_transform(log_mel.shape[-1], log_mel.device)
    mel = log_mel.float().clamp(max=_LOUDEST).exp() - floor
    power = (mel @ torch.linalg.pinv(transform.mel_scale.fb)).clamp(min=0).T
    window = transform.spectrogram.window
    sound = torchaudio.functional.griffinlim(power, window, FFT, HOP, WINDOW, 2, _ITERATIONS, 0.99, samples, True)
    return sound.clamp(-1, 1)
