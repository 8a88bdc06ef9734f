"""The settings of the layers that systems share."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nanbench.bench.config.schema import ProperShare, Share
from nanbench.bench.config.settings import Settings, added
from nanbench.bench.corpora.clip import MOUTH_SIZE

Masking = Literal["add_in_place", "add", "lowest", "minus_inf"]
Side = Annotated[int, Field(ge=16, le=MOUTH_SIZE)]


class Arithmetic(Settings):
    """This says how the scores are computed.

    In exact arithmetic all choices agree, where each row has a visible key.
    """

    scale: Literal["last", "first", "wavlm"] = "last"  # after the products, or on the query before them
    fp32_from: Literal["nowhere", "products", "mask", "softmax"] = "nowhere"
    mask: Masking = "minus_inf"
    fused: bool = False
    # Each takes away a shift that a row's scores share, which softmax ignores.
    keys: Literal["plain", "no_bias", "centred"] = added("plain")
    # Each of these gives another function, unlike all the above.
    query_key_norm: bool = added(False)
    soft_cap: PositiveFloat | None = added(None)  # a logit becomes cap × tanh(logit / cap), as in Gemma 2

    @model_validator(mode="after")
    def _cap_is_computed(self) -> Self:
        if self.soft_cap and (self.fused or self.scale == "wavlm"):
            raise ValueError("`soft_cap` needs the logits themselves, which `fused` and the scale `wavlm` never hold")
        return self


class LayerSettings(Settings):
    """These are the sizes and the arithmetic that every attention layer has."""

    width: PositiveInt
    heads: PositiveInt
    inner: PositiveInt  # the feed-forward's width
    dropout: ProperShare = 0.1
    layer_drop: ProperShare = 0
    attention: Arithmetic = Arithmetic()

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("`width` must be a multiple of twice `heads`")
        return self


class TransformerSettings(LayerSettings):
    """These add the place of the norms, and a convolution for positions."""

    pre_norm: bool = False
    position_kernel: PositiveInt = 128
    position_groups: PositiveInt = 16


class FlowSettings(Settings):
    """These are the settings of Voicebox's network."""

    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    inner: PositiveInt
    time_width: PositiveInt = 64
    registers: NonNegativeInt = 16
    query_key_norm: bool = True
    score_factor: PositiveFloat | None = 10  # null is the usual 1 / √depth
    norm_epsilon: PositiveFloat = 1e-12
    fp32_branches: bool = False
    skips: bool = added(True)  # U-Net skips, from the first half of the layers to the second
    attention: Arithmetic = Arithmetic(mask="lowest")

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("`width` must be a multiple of twice `heads`")
        return self


class FrontEndSettings(Settings):
    """These are the convolutions that turn sound into frames."""

    input: Literal["waveform", "log_mel"] = "waveform"
    channels: tuple[PositiveInt, ...] = (512,) * 7
    kernels: tuple[PositiveInt, ...] = (10, 3, 3, 3, 3, 2, 2)
    strides: tuple[PositiveInt, ...] = (5, 2, 2, 2, 2, 2, 2)
    pretraining_gradient: NonNegativeFloat = 0.1  # multiplies the gradient that enters it
    finetuning_gradient: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if not 0 < len(self.channels) == len(self.kernels) == len(self.strides):
            raise ValueError("`channels`, `kernels` and `strides` must be equally long")
        return self


class MaskSettings(Settings):
    """Each rate is the count of spans for each frame or channel. Spans may overlap."""

    span: PositiveInt = 10
    pretraining: Share = 0.065
    finetuning: Share = 0.065
    channel_span: PositiveInt = 64
    channels: Share = 0.5 / 64
    duplicate_logit: float | None = None  # for a candidate that equals the target; null is -inf


class LipSettings(Settings):
    """These say how the mouths are cropped, augmented and encoded."""

    crop: tuple[Side, Side] = (88, 88)  # height and width
    shrink: PositiveInt = 1
    shift: NonNegativeInt = 4  # of the crop in training, in pixels
    flip: Share = 0.5
    mask_frames: NonNegativeInt = 10  # the longest time mask; there is one for each second
    stem_kernel: tuple[PositiveInt, PositiveInt] = (5, 7)  # in time and in space
    channels: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (64, 128, 256, 512)
    blocks: PositiveInt = 2


class AdversarySettings(Settings):
    """These are the settings of MIR-GAN's discriminator and of its loss."""

    widths: tuple[PositiveInt, PositiveInt] = (256, 64)
    loss_from: Literal["probabilities", "logits"] = "probabilities"
    clamp: ProperShare = 0  # keeps the probability this far from 0 and 1
    frozen_in_second_phase: bool = False
    rewards_certainty: bool = True  # whether the first phase also maximises the generator's loss


class SpecAugment(Settings):
    """These are the masks that hide bands and frames in training."""

    band_masks: NonNegativeInt = 2
    band_width: NonNegativeInt = 27
    time_masks: NonNegativeInt = 5
    time_share: Share = 0.05
