"""Every setting of a run but the model's own, which each system declares."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nanbench.bench.config.settings import Settings, added

Share = Annotated[float, Field(ge=0, le=1)]
ProperShare = Annotated[float, Field(ge=0, lt=1)]


class Optimiser(Settings):
    """These are the settings of Adam, and of what is done to the gradients before it."""

    kind: Literal["adam", "adamw"] = "adam"
    learning_rate: PositiveFloat
    rate_factor: PositiveFloat = 1  # lets one variant lower the rate of every size
    betas: tuple[ProperShare, ProperShare] = (0.9, 0.98)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0
    clip: PositiveFloat | None = None
    nonfinite_gradients: Literal["skip", "zero"] = "skip"


class Schedule(Settings):
    """`warmup` and `hold` are shares of the updates, so a schedule keeps its shape under any budget."""

    warmup: Share = 0.1
    hold: Share = 0
    decay: Literal["inverse_sqrt", "linear", "cosine", "exponential", "none"] = "linear"
    final: Share = 0  # of the peak rate


class Batches(Settings):
    """These say how clips are chosen, joined and put together for an update."""

    seconds: PositiveFloat  # of sound in a batch, padding included
    accumulate: PositiveInt = 1
    enlarge: PositiveInt = 1  # multiplies `accumulate`, so that one variant serves every size
    order: Literal["bucketed", "shuffled", "longest_first"] = "bucketed"
    longest_clip: PositiveFloat | None = None  # in seconds; longer training clips are left out
    subset: str | None = added(None)  # trains only on this part of the training split, such as train-clean-100
    crop: PositiveFloat | None = None  # to at most these seconds and to the batch's shortest clip; drops the text
    joined: Share = 0  # of the updates, from the start, see runs of clips joined without their silences
    joined_clips: PositiveInt = 4
    babble: Share = 0  # of the training clips get noise
    babble_db: tuple[float, float] = (-5, 20)


class Stage(Settings):
    """This is what pre-training and training each have of their own."""

    optimiser: Optimiser
    schedule: Schedule = Schedule()
    batches: Batches


class Pretraining(Stage):
    """This stage takes the first share of the updates."""

    share: ProperShare  # of the updates


class Scaler(Settings):
    """These are the settings of the dynamic loss scale."""

    initial: PositiveFloat = 65536
    window: PositiveInt = 2000
    floor: PositiveFloat = 1e-4


class Units(Settings):
    """These say how text is cut into tokens."""

    kind: Literal["characters", "bpe", "unigram"] = "characters"
    size: Annotated[int, Field(ge=32)] = 256  # of a subword vocabulary, the blank included


class Teacher(Settings):
    """This is the fp32 run whose model makes the labels. Every run that needs them shares it."""

    recipe: str
    variant: str = "fixed"
    updates: PositiveInt | None = None
    size: str | None = added(None)  # in place of the run's own


class Labels(Settings):
    """These say how each frame gets its label."""

    kind: Literal["mfcc", "layer", "alignment"]
    clusters: Annotated[int, Field(ge=2, le=30000)] = 100
    layer: PositiveInt = 1
    teacher: Teacher | None = None


class Decoding(Settings):
    """These say how a trained model is read, and on how much speech."""

    beam: PositiveInt = 4
    ctc_weight: Share = 0.5
    ode_steps: PositiveInt = 8  # for a system that generates speech
    guidance: NonNegativeFloat = 0.7
    babble_db: tuple[float, ...] = ()  # the test set is also scored in babble, at each of these ratios
    utterances: PositiveInt | None = None  # score only so many of each held-out split
    validation_utterances: PositiveInt | None = added(None)  # in place of that, for the validation split
    decoder_alone: bool = added(False)  # also reads the attention decoder greedily, without CTC
    references: bool = added(True)  # for a system that generates speech, also reads the floor, chance and real sound

    def limit(self, split: str) -> int | None:
        return (self.validation_utterances if split == "validation" else None) or self.utterances


class Gpu(Settings):
    """Shortcuts that torch may take on a GPU. Without them fp32 is fp32, and half products are summed in fp32."""

    tf32: bool = False
    reduced_precision_sums: bool = False


class Config(Stage):
    """These are all the settings of a run. Its own stage is the one after any pre-training."""

    system: str
    model: dict[str, Any] = Field(default_factory=dict)
    updates: PositiveInt
    half: Literal["autocast", "whole-model"] = "autocast"
    scaler: Scaler = Scaler()
    pretraining: Pretraining | None = None
    units: Units = Units()
    labels: Labels | None = None
    decoding: Decoding = Decoding()
    rollbacks: NonNegativeInt = 0
    world_size: PositiveInt = 1  # checked against the real count of processes only where it is given
    gpu: Gpu = added(Gpu())
    fp32_batch_norm: bool = added(False)  # a whole-model half run keeps its batch norms, with their statistics, wide
    rounding: Literal["nearest", "stochastic", "kahan", "master"] = added("nearest")  # of a step, in bf16-true
    logit_clip: PositiveFloat | None = added(None)
    score_penalty: NonNegativeFloat = added(0)
    independent_decay: ProperShare = added(0)  # every weight loses this share in each update, whatever the rate
    remedy: str | None = added(None)  # the user's own, in remedies/NAME.py
    watch_mend: bool = added(False)  # it trains under `nanbench watch --mend`
    sweep: bool = added(False)  # the run helps to choose a workload, so it never sees the test split
    held_out_every: PositiveInt | None = added(None)  # updates between two checks of the held-out loss
    stop_at: PositiveInt | None = added(None)  # ends the run there, on the schedule of its whole budget
    drift: dict[Annotated[str, Field(pattern=r"_drift$")], str] = added({})  # a curve's name, and a pattern of weights

    @property
    def last_update(self) -> int:
        return min(self.stop_at or self.updates, self.updates)

    @property
    def pretraining_updates(self) -> int:
        if self.pretraining is None:
            return 0
        return min(round(self.pretraining.share * self.updates), self.updates - 1)

    @property
    def check_interval(self) -> int:
        """By default it is a tenth of the budget, within limits."""
        return self.held_out_every or min(max(self.updates // 10, 10), 2000)
