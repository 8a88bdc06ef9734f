"""Batches of noise, for checks and timings that need no corpus."""

import torch

from nanbench.bench.corpora.clip import MOUTH_SIZE, SAMPLES_PER_FRAME
from nanbench.bench.models.system import Batch, Task

MADE_UP_TASK = Task(vocabulary=29, labels=100)


def noise_batch(*lengths: int, tokens: int, seed: int, dtype: torch.dtype = torch.float32) -> Batch:
    """Returns random clips of so many samples, with all that any recipe reads."""
    samples = torch.tensor(lengths)
    generator = torch.Generator().manual_seed(seed)
    clips = len(lengths)
    longest = max(lengths)
    frames = (clips, longest // SAMPLES_PER_FRAME + 1, MOUTH_SIZE, MOUTH_SIZE)
    sound = torch.randn(clips, longest, generator=generator, dtype=dtype) / 10
    return {
        "sound": sound * (torch.arange(longest) < samples[:, None]),
        "samples": samples,
        "tokens": torch.randint(1, MADE_UP_TASK.vocabulary, (clips, tokens), generator=generator),
        "token_counts": torch.full_like(samples, tokens),
        "mouths": torch.randint(256, frames, generator=generator, dtype=torch.uint8),
        "labels": torch.randint(MADE_UP_TASK.labels, (clips, longest // 160 + 1), generator=generator),
    }
