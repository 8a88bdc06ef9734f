"""The atlas: every measured checkpoint in its tables, and its headroom by layer in one picture."""

import math

from matplotlib.figure import Figure

from nanbench.bench.config.protocol import ATTENTIONS, PRECISIONS
from nanbench.bench.report.plots import COLOURS
from nanbench.bench.report.pretrained import Arm, Pretrained
from nanbench.bench.report.table import Table

HALVES = ("bf16", "fp16")
PANELS_ACROSS = 4
FEWEST_CLIPS = 8  # behind a published cosine


def short_name(measured: Pretrained) -> str:
    return measured.model.rpartition("/")[2]


def _finite_text(measured: Pretrained, precision: str) -> str:
    """Says with which kinds of attention an output was not finite."""
    readings = {attention: measured.readings.get(Arm(precision, attention).name) for attention in ATTENTIONS}
    failing = [attention for attention, reading in readings.items() if reading and reading.nonfinite]
    if not failing:
        return "finite"
    if len(failing) == len(ATTENTIONS):
        return "NaN"
    return f"NaN if {failing[0]}"


def _overview_line(measured: Pretrained) -> list[str]:
    layers = [measured.tightest(mended=mended) for mended in (False, True)]
    return [
        short_name(measured),
        str(measured.utterances),
        *(f"{layer.bits:.1f}" if layer else "" for layer in layers),
        *(_finite_text(measured, half) for half in HALVES),
        f"{measured.stuck_share:.0%}",
    ]


def overview(checkpoints: list[Pretrained]) -> Table:
    header = ["checkpoint", "utterances", "bits left", "mended", *HALVES, "stuck in bf16"]
    caption = (
        '"Bits left" are the doublings to fp16\'s limit with eager attention; below 0 it overflows. "Mended" is the '
        'same without the biases that cannot change the output. "Stuck" is the share of the weights that a step of '
        "1e-5 cannot move."
    )
    return Table("The atlas", header, list(map(_overview_line, checkpoints)), caption)


def cosines(checkpoints: list[Pretrained]) -> Table:
    lines = []
    for measured in checkpoints:
        if measured.gradients is None or len(measured.gradients.clips) < FEWEST_CLIPS:
            continue
        for mended in (False, True) if measured.idle_biases else (False,):
            name = f"{short_name(measured)}, mended" if mended else short_name(measured)
            lines.append([name, *(measured.cosine_text(Arm(half, mended=mended)) for half in HALVES)])
    caption = f"The gradient's cosine with fp32's, under eager attention: the median and range of {FEWEST_CLIPS} clips."
    return Table("Cosines", ["checkpoint", *HALVES], lines, caption)


def wers(by_name: dict[str, Pretrained]) -> Table:
    lines = [
        [name, str(measured.utterances), *(measured.wer_text(Arm(precision)) for precision in PRECISIONS)]
        for name, measured in by_name.items()
    ]
    caption = "WER in percent, with its 95% interval. The mended checkpoint is what --save-mended wrote."
    return Table("WER", ["checkpoint", "utterances", *PRECISIONS], lines, caption)


def picture(checkpoints: list[Pretrained]) -> Figure:
    down = math.ceil(len(checkpoints) / PANELS_ACROSS)
    figure = Figure((10, 0.4 + 1.7 * down), layout="constrained")
    panels = list(figure.subplots(down, PANELS_ACROSS, sharey=True, squeeze=False).flat)
    for axes, measured in zip(panels, checkpoints, strict=False):
        axes.axhspan(-3, 0, color="#f6dcd0", linewidth=0)
        for mended, label, variant in ((True, "mended", "fixed"), (False, "as published", "reported")):
            bits = [layer.bits for layer in measured.layers_of(mended=mended)]
            if bits:
                axes.plot(bits, color=COLOURS[variant], linewidth=2.4 if mended else 1, label=label)
        axes.set(ylim=(-3, 16), xticks=[])
        axes.set_title(short_name(measured), fontsize=8)
    for axes in panels[len(checkpoints) :]:
        axes.set_axis_off()
    figure.supxlabel("layers, from input to output", fontsize=9)
    figure.supylabel("bits left to fp16's limit", fontsize=9)
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside upper center", ncols=2, frameon=False)
    return figure
