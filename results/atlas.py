"""The atlas: every measured checkpoint in one table, and its headroom by layer in one picture."""

import math

from matplotlib.figure import Figure

from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.plots import COLOURS
from nanbench.bench.report.pretrained import Arm, Pretrained

HALVES = ("bf16", "fp16")
PANELS_ACROSS = 4


def short_name(measured: Pretrained) -> str:
    return measured.model.rpartition("/")[2]


def row(measured: Pretrained, *, mended: bool) -> list[str]:
    def both(texts: list[str]) -> str:
        return " / ".join(filter(None, texts))

    arms = {half: [Arm(half, attention, mended) for attention in ("eager", "fused")] for half in HALVES}
    tightest, clips = measured.tightest(mended=mended), measured.gradients.clips if measured.gradients else []
    return [
        f"mended ({len(measured.idle_biases or ())} biases)" if mended else short_name(measured),
        "" if mended else f"{measured.utterances}, {len(clips)}",
        f"{tightest.bits:.1f}" if tightest else "",
        measured.wer_text(Arm("fp32", mended=mended), interval=False),
        *(both([measured.wer_text(arm, interval=False) for arm in arms[half]]) for half in HALVES),
        *(both([measured.cosine_text(arm) for arm in arms[half]]) for half in HALVES),
    ]


def table(checkpoints: list[Pretrained]) -> str:
    header = ["checkpoint", "n", "bits", "WER fp32", "WER bf16", "WER fp16", "cosine bf16", "cosine fp16"]
    rows = [row(each, mended=mended) for each in checkpoints for mended in (False, True)[: 1 + bool(each.idle_biases)]]
    sources = sorted({f"{each.corpus}, on {each.hardware}" for each in checkpoints})
    emulated = " Half precision is emulated." * any(each.emulated for each in checkpoints)
    caption = (
        "A pair is eager / fused attention. n: the test utterances read, and the clips behind the gradients. "
        "bits: the doublings left to fp16's limit with eager attention; below 0 it overflows. WER is in percent, and "
        "of so few utterances that it shows a failure, but ranks nothing. The cosine is the whole gradient's with "
        f"fp32's. Corpus: {'; '.join(sources)}.{emulated} Nothing here is random, so there are no seeds."
    )
    return markdown_blocks(markdown_table([header, *rows]), f"{markdown_text(caption)}\n")


def picture(checkpoints: list[Pretrained]) -> Figure:
    down = math.ceil(len(checkpoints) / PANELS_ACROSS)
    figure = Figure((10, 0.4 + 1.7 * down), layout="constrained")
    panels = list(figure.subplots(down, PANELS_ACROSS, sharey=True, squeeze=False).flat)
    for axes, measured in zip(panels, checkpoints, strict=False):
        axes.axhspan(-3, 0, color="#f6dcd0", linewidth=0)
        for mended, label, variant in ((True, "mended", "fixed"), (False, "as published", "reported")):
            if bits := [layer.bits for layer in measured.layers_of(mended=mended)]:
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
