"""The tables of published checkpoints."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.config.settings import validated
from nanbench.bench.report.formats import markdown_table, markdown_text
from nanbench.bench.report.margins import bits_left
from nanbench.bench.scoring.wer import WordErrors
from nanbench.files import read_json, require_format

FORMAT = 1


class _Reading(BaseModel):
    tally: list[tuple[int, int, int]]
    nonfinite: int

    def __str__(self) -> str:
        errors = WordErrors.from_tally(self.tally)
        spoilt = f", {self.nonfinite} not finite" if self.nonfinite else ""
        low, high = errors.interval()
        return f"{errors.wer or 0:.1f} ({low:.1f}–{high:.1f}){spoilt}"


class _Layer(BaseModel):
    layer: str
    module: str
    op: str | None
    largest: PositiveFloat

    @property
    def line(self) -> list[str]:
        place = [self.layer or "(top level)", self.module, self.op or ""]
        return [*place, f"{self.largest:,.0f}", f"{bits_left(self.largest):.1f}"]


class Pretrained(BaseModel):
    protocol: int
    model: str
    parameters: int
    corpus: str
    utterances: int
    listed: int
    seconds: float
    hardware: str
    emulated: bool
    readings: dict[str, _Reading]
    layers: list[_Layer]

    @classmethod
    def read(cls, path: Path) -> "Pretrained":
        return cls.checked(read_json(path), path)

    @classmethod
    def checked(cls, stored: Any, path: Path) -> "Pretrained":
        require_format(path, stored, FORMAT)
        return validated(cls, stored, path)

    def summary(self) -> str:
        caption = (
            f"{self.model} ({self.parameters / 1e6:.0f}M parameters) on {self.utterances} of {self.listed} test "
            f"utterances of {self.corpus} ({self.seconds / 60:.0f} minutes), read greedily under "
            f"{'emulated ' if self.emulated else ''}autocast, with eager attention. "
            f"Hardware: {self.hardware}. Protocol {self.protocol}."
        )
        layer, module, op, largest, bits = max(self.layers, key=lambda layer: layer.largest).line
        lines = [
            [*(f"WER in {name}, %" for name in PRECISIONS), "nearest to fp16's limit"],
            [
                *(str(self.readings.get(name, "")) for name in PRECISIONS),
                f"{largest} ({bits} bits): {op} in {layer} {module}",
            ],
        ]
        return f"{markdown_text(caption)}\n\n{markdown_table(lines)}"

    def page(self) -> str:
        # A stored file may hold our own check of the logits, as an `abs` outside every layer.
        layers = [layer.line for layer in self.layers if (layer.layer, layer.op) != ("", "abs")]
        lines = [["layer", "tightest module", "op", "largest", "bits left"], *layers]
        legend = (
            "The largest value that autocast would hold in fp16, from the fp32 pass, and the doublings left to 65,504."
        )
        return f"{self.summary()}\n{legend}\n\n{markdown_table(lines)}"
