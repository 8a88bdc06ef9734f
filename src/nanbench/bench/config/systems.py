"""What each built-in system takes under `model`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nanbench.bench.config.espnet_configs import honoured, initial_weight_files
from nanbench.bench.config.layers import (
    AdversarySettings,
    Arithmetic,
    FlowSettings,
    FrontEndSettings,
    LayerSettings,
    LipSettings,
    MaskSettings,
    SpecAugment,
    TransformerSettings,
)
from nanbench.bench.config.schema import ProperShare, Share
from nanbench.bench.config.settings import Settings, added, read_yaml
from nanbench.bench.home import HOME
from nanbench.errors import InputError


class StackSettings(Settings):
    """These are the stages of one Efficient Conformer stack."""

    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    blocks: tuple[PositiveInt, ...]
    strides: tuple[PositiveInt, ...] = ()  # between the stages
    intermediate: tuple[PositiveInt, ...] = ()  # the blocks, counted from 1, that an intermediate CTC follows

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if not len(self.widths) == len(self.blocks) == len(self.strides) + 1:
            raise ValueError("give a width and a count of blocks for each stage, and a stride between each two")
        return self


class AvecSettings(Settings):
    """These say which streams AVEC has, and how large each is."""

    sound: StackSettings | None = None
    video: StackSettings | None = None
    joint: StackSettings | None = None
    sound_channels: PositiveInt = 180
    lips: LipSettings = LipSettings()
    heads: PositiveInt = 4
    kernel: PositiveInt = 15
    dropout: ProperShare = 0.1
    patch: PositiveInt = 3
    hide_padded_queries: bool = True
    attention: Arithmetic = Arithmetic(mask="add_in_place")
    spec_augment: SpecAugment = SpecAugment()

    @model_validator(mode="after")
    def _stacks_fit(self) -> Self:
        stacks = [stack for stack in (self.sound, self.video, self.joint) if stack]
        if len(stacks) not in (1, 3) or (self.joint and len(stacks) == 1):
            raise ValueError("give the stack `sound` alone, `video` alone, or both with `joint`")
        if any(width % self.heads or width % 2 for stack in stacks for width in stack.widths):
            raise ValueError("every width must be even, and a multiple of `heads`")
        return self


class EspnetSettings(Settings):
    """These hold an ESPnet config's model keys."""

    config: dict[str, Any]
    faster_kernels: bool = added(False)

    @field_validator("config", mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        """A path becomes the file's model keys, so that the record holds them and an edit reruns the run."""
        if not isinstance(value, str):
            if isinstance(value, dict):
                return honoured(value, "model.config")
            return value
        own = Path(value).expanduser()
        built_in = HOME / "recipes" / "espnet_conformer" / value
        path = built_in if built_in.is_file() and not own.is_file() else own
        config = honoured(read_yaml(path), path)
        for file in initial_weight_files(config):
            if not file.is_file():
                raise InputError(f'{path}: its "init_param" names {file}, which is not there')
        return config


class MirGanSettings(TransformerSettings):
    """These are the sizes of MIR-GAN's parts, and the weights of its losses."""

    pre_norm: bool = True
    two_stream_layers: PositiveInt
    generator_layers: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    decoder_heads: PositiveInt
    lips: LipSettings = LipSettings(mask_frames=0)
    front_end_gradient: NonNegativeFloat = 0.1
    adversary: AdversarySettings = AdversarySettings()
    frozen_encoder: Share = 0  # of the updates, from the start, train only the decoder and the discriminator
    ctc_weight: Share = 0


class Speech2cSettings(TransformerSettings):
    """These are the sizes of Speech2C's encoder and decoder, and the weights of their losses."""

    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_reach: PositiveInt = 160
    decoder_reach: PositiveInt = 24
    front_end: FrontEndSettings = FrontEndSettings()
    masks: MaskSettings = MaskSettings()
    final_width: PositiveInt = 256
    frozen_encoder: Share = 0  # of fine-tuning, from its start


class VoiceboxSettings(FlowSettings):
    """These add Voicebox's conditioning to its network's settings."""

    conditioned: bool = True
    label_width: PositiveInt = 128


class W2v2Settings(LayerSettings):
    """These are the sizes of the Conformer and of its quantiser."""

    blocks: PositiveInt
    kernel: PositiveInt = 31
    positions: Literal["relative", "rotary"] = "relative"
    front_end: FrontEndSettings = FrontEndSettings()
    masks: MaskSettings = MaskSettings()
    codes: PositiveInt = 320  # in each of two groups
    final_width: PositiveInt = 256
    distractors: PositiveInt = 100
    # The Gumbel temperature starts at 2, would reach this by the end of pre-training, and stops at 0.5.
    final_temperature: PositiveFloat = 0.27


class FinetuneSettings(Settings):
    """These say which checkpoint is fine-tuned, and how it is changed first."""

    checkpoint: str  # a name on the Hugging Face hub, or a folder
    attention: Literal["eager", "fused", "fp32_scores"] = "eager"
    key_bias: bool = True  # false drops each bias that the output is shown not to depend on
    dropout: bool = False  # the checkpoint's own rates, and its LayerDrop
    fresh_head: PositiveFloat | None = added(None)  # a head that starts from zero, at this multiple of the rate
    faster_kernels: bool = added(False)  # on a CPU, the same function by cheaper operations


# By the name of the system's module.
BUILT_IN: dict[str, type[Settings]] = {
    "avec": AvecSettings,
    "espnet": EspnetSettings,
    "finetune": FinetuneSettings,
    "mirgan": MirGanSettings,
    "speech2c": Speech2cSettings,
    "voicebox": VoiceboxSettings,
    "w2v2_conformer": W2v2Settings,
}
