"""MIR-GAN's discriminator and its losses: the arithmetic that turns its gradients NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.config.layers import AdversarySettings
from nanbench.bench.models.gauge import Gauge
from nanbench.precision.policy import at_least_fp32


class Discriminator(nn.Module):
    """It has three linear layers with nothing between them, so nothing bounds the logit."""

    def __init__(self, width: int, settings: AdversarySettings) -> None:
        super().__init__()
        self.settings = settings
        first, second = settings.widths
        self.layers = nn.Sequential(nn.Linear(width, first), nn.Linear(first, second), nn.Linear(second, 1))
        self.logits = Gauge("discriminator_logit")
        self.dropped = Gauge("dropped_frame_share")

    def forward(self, frames: Tensor, *, as_sound: bool, as_video: bool) -> Tensor:
        """Returns the sum over all frames of −ln D if `as_sound`, and of −ln(1 − D) if `as_video`."""
        logits = self.layers(frames)
        if as_sound and as_video:  # only here is every large logit a danger
            logits = self.logits(logits)
        if self.settings.loss_from == "logits":
            exact = at_least_fp32(logits)
            terms = []
            if as_sound:
                terms.append(F.softplus(-exact))
            if as_video:
                terms.append(F.softplus(exact))
            return torch.stack(terms).sum()

        sound = logits.sigmoid()
        if self.settings.clamp:
            sound = sound.clamp(self.settings.clamp, 1 - self.settings.clamp)
        nats = -sound.log() if as_sound else torch.zeros_like(sound)
        if as_video:
            nats = nats - (1 - sound).log()
        # The fault. Dropping a saturated frame keeps the loss finite, and leaves 0 / 0 in the logarithm's gradient.
        finite = nats.isfinite()
        self.dropped(1 - finite.float().mean())
        return at_least_fp32(nats[finite]).sum()
