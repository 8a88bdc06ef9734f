"""pretrained.json, and the page of one published checkpoint."""

from itertools import product
from statistics import median
from typing import Any, Literal, NamedTuple

from pydantic import PositiveFloat

from nanbench.bench.analysis.margins import bits_left
from nanbench.bench.config.protocol import ATTENTIONS, PRECISIONS
from nanbench.bench.records import Part, Stored
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.scoring.wer import BY_CHARACTER, Unit, WordErrors

# Format 1 is this with CTC models alone, as published and with eager attention, and without gradients.
# Format 2 has no `by_clip`, and its cosines are those of all clips' summed gradient.
FORMAT = 3
SMALL_STEP = 1e-5  # a usual rate of fine-tuning, which is about Adam's step


class Arm(NamedTuple):
    """This is one way to run the checkpoint."""

    precision: str
    attention: str = "eager"
    mended: bool = False

    @classmethod
    def every(cls) -> list["Arm"]:
        return [cls(*axes[::-1]) for axes in product((False, True), ATTENTIONS, PRECISIONS)]

    @property
    def name(self) -> str:
        words = [self.precision]
        if self.attention == "fused":
            words.append("fused")
        if self.mended:
            words.append("mended")
        return " ".join(words)


class Reading(Part):
    """These are one arm's word errors, and the count of utterances whose output was not finite."""

    tally: list[tuple[int, int, int]]
    nonfinite: int

    @property
    def errors(self) -> WordErrors:
        return WordErrors.from_tally(self.tally)


class Layer(Part):
    """This is the largest value in one layer, and where it arose."""

    layer: str
    module: str
    op: str | None
    largest: PositiveFloat

    @property
    def bits(self) -> float:
        return bits_left(self.largest)


class Gradients(Part):
    """These say how true each arm's gradient is, on a few short clips."""

    clips: list[str]
    cosines: dict[str, float | None]  # by arm, the median over the clips; None where a step is not finite
    by_clip: dict[str, list[float | None]] = {}

    @classmethod
    def of(cls, clips: list[str], by_clip: dict[str, list[float | None]]) -> "Gradients":
        cosines = {name: _median(values) for name, values in by_clip.items()}
        return cls(clips=clips, cosines=cosines, by_clip=by_clip)


def _median(cosines: list[float | None]) -> float | None:
    finite = [cosine for cosine in cosines if cosine is not None]
    return median(finite) if len(finite) == len(cosines) else None


class Pretrained(Stored):
    """This is all that was measured of one checkpoint."""

    format: int = FORMAT
    protocol: int
    model: str
    kind: Literal["ctc", "whisper", "encoder"] = "ctc"
    revision: str | None = None
    parameters: int
    corpus: str
    fingerprint: str | None = None
    listed: int
    unit: Unit = "word"
    hardware: str
    emulated: bool
    gpu: dict[str, Any] | None = None
    utterances: int = 0
    seconds: float = 0
    readings: dict[str, Reading] = {}  # by arm
    layers: list[Layer] = []
    idle_biases: list[str] | None = None  # which mending drops; None if they were not looked for
    mended_layers: list[Layer] = []
    gradients: Gradients | None = None
    stuck_share: float | None = None  # of the weights, which a small step cannot move in bf16
    versions: dict[str, str] = {}
    commit: str | None = None

    def layers_of(self, *, mended: bool) -> list[Layer]:
        # A stored file may hold our own check of the logits, as an `abs` outside every layer.
        return [
            layer for layer in (self.mended_layers if mended else self.layers) if (layer.layer, layer.op) != ("", "abs")
        ]

    def tightest(self, *, mended: bool) -> Layer | None:
        return max(self.layers_of(mended=mended), key=lambda layer: layer.largest, default=None)

    def wer_text(self, arm: Arm, *, interval: bool = True) -> str:
        reading = self.readings.get(arm.name)
        if reading is None:
            return ""
        errors = reading.errors
        if reading.nonfinite == errors.utterances:
            return "NaN"
        span = " ({:.1f}–{:.1f})".format(*errors.interval()) if interval else ""
        text = "finite" if self.kind == "encoder" else f"{errors.wer or 0:.1f}{span}"
        return text + (f", NaN on {reading.nonfinite}" if reading.nonfinite else "")

    def cosine_text(self, arm: Arm) -> str:
        if not self.gradients or arm.name not in self.gradients.cosines:
            return ""
        cosine = self.gradients.cosines[arm.name]
        if cosine is None:
            return "NaN"
        each = sorted(filter(None, self.gradients.by_clip.get(arm.name, [])))
        if len(each) > 1:
            return f"{cosine:.3f} ({each[0]:.3f} to {each[-1]:.3f})"
        return f"{cosine:.3f}"

    @property
    def caption(self) -> str:
        gradients = f" Short clips behind the gradients: {len(self.gradients.clips)}." if self.gradients else ""
        autocast = "emulated autocast" if self.emulated else "autocast"
        text = (
            f"{self.model} ({self.parameters / 1e6:.0f}M parameters) on {self.utterances} of {self.listed} test "
            f"utterances of {self.corpus} ({self.seconds / 60:.1f} minutes), read greedily under "
            f"{autocast}.{gradients} Hardware: {self.hardware}. Protocol {self.protocol}."
        )
        return f"{text} {BY_CHARACTER}" if self.unit == "character" else text

    def summary(self) -> str:
        lines = [
            [
                "mended" if arm.mended else "as published",
                arm.attention,
                arm.precision,
                self.wer_text(arm),
                self.cosine_text(arm),
            ]
            for arm in Arm.every()
            if arm.name in self.readings
        ]
        header = ["weights", "attention", "precision", "WER, %", "gradient's cosine with fp32's"]
        nearest = []
        for mended, label in ((False, ""), (True, ", mended")):
            layer = self.tightest(mended=mended)
            if layer:
                place = f"{layer.layer} {layer.module}".strip()
                size = f"{layer.largest:,.0f} ({layer.bits:.1f} bits)"
                nearest.append(f"Nearest to fp16's limit{label}: {size}: {layer.op} in {place}.")
        if self.idle_biases is not None:
            nearest.append(f"Mending drops {len(self.idle_biases)} biases that the output does not depend on.")
        if self.stuck_share is not None:
            nearest.append(f"In bf16, a step of {SMALL_STEP:g} cannot move {self.stuck_share:.0%} of the weights.")
        notes = nearest and f"{markdown_text(' '.join(nearest))}\n"
        return markdown_blocks(f"{markdown_text(self.caption)}\n", markdown_table([header, *lines]), notes or "")

    def page(self) -> str:
        return markdown_blocks(self.summary(), self.layers_table())

    def layers_table(self) -> str:
        mended = {layer.layer: f"{layer.bits:.1f}" for layer in self.mended_layers}
        lines = [
            [
                layer.layer or "(top level)",
                layer.module,
                layer.op or "",
                f"{layer.largest:,.0f}",
                f"{layer.bits:.1f}",
                mended.get(layer.layer, ""),
            ]
            for layer in self.layers_of(mended=False)
        ]
        header = ["layer", "tightest module", "op", "largest", "bits left", "mended"]
        legend = (
            "The largest value that autocast would hold in fp16 with eager attention, from the fp32 pass, "
            "and the doublings left to 65,504.\n"
        )
        table = markdown_table([line[: 6 if mended else 5] for line in (header, *lines)])
        return markdown_blocks(table and legend, table)
