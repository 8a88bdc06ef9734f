"""The tables of the `real_size` suite: fine-tuning a published checkpoint, and the drift of a key bias."""

from functools import partial
from statistics import fmean

import atlas
from evidence import FINETUNING, Evidence
from matplotlib.figure import Figure

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.grouping import Section, grouped, sections
from nanbench.bench.report.plots import COLOURS, Plot, as_svg
from nanbench.bench.report.pretrained import Arm
from nanbench.bench.report.statistics import comparable_errors, wer_over_seeds
from nanbench.bench.report.verdicts import incidence_text
from nanbench.bench.report.words import variant_title

_DASHES = {"fp32": "-", "bf16": "--", "fp16": ":"}


def finetuning_table(section: Section) -> str:
    lines = [["variant", "precision", "diverged (95% interval, %)", "held-out loss", "WER by seed, %", "WER, %"]]
    for row in section.rows:
        for precision, runs in row.runs.items():
            errors = comparable_errors(runs)[1]
            losses = [run.held_out.loss for run in runs if run.held_out and run.held_out.loss is not None]
            lines.append(
                [
                    variant_title(FINETUNING, row.first.variant),
                    precision,
                    incidence_text(runs),
                    f"{fmean(losses):.2f}" if losses else "",
                    ", ".join(f"{some.wer:.1f}" for some in errors),
                    "{:.1f} ({:.1f}–{:.1f})".format(*wer_over_seeds(errors)) if errors else "",
                ]
            )
    legend = "The WER is the mean over seeds, with the span of their 95% intervals."
    return markdown_blocks(markdown_table(lines), f"{markdown_text(f'{legend} {section.caption}')}\n")


def held_out_curves(section: Section) -> Figure:
    figure = Figure((8, 2.6), layout="constrained")
    for axes, variant in zip(figure.subplots(1, 2, sharey=True), ("reported", "fixed"), strict=True):
        for precision in PRECISIONS:
            runs = [run for run in section.records if (run.variant, run.precision) == (variant, precision)]
            for number, run in enumerate(runs):
                points = [(update, loss) for update, loss in run.held_out_curve if loss is not None]
                label = "_" if number else precision + ("" if points else ": NaN from the start")
                axes.plot(
                    *(zip(*points, strict=True) if points else ([], [])),
                    color=COLOURS[precision],
                    linestyle=_DASHES[precision],
                    label=label,
                )
        axes.set(title=variant_title(FINETUNING, variant), xlabel="update", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.legend(frameon=False)
    figure.supylabel("held-out loss", fontsize=9)
    return figure


def drift_table(section: Section) -> str:
    def final(runs: list[Record], name: str) -> str:
        values = [value for run in runs if (value := run.curves[name][-1]) is not None]
        return f"{fmean(values):.2g} ({min(values):.2g}–{max(values):.2g})"

    lines = [["Adam's epsilon", "precision", "key bias", "query bias"]]
    by_epsilon = grouped(section.records, lambda run: run.config["optimiser"]["epsilon"])
    for epsilon, some in sorted(by_epsilon.items()):
        by_precision = grouped(some, lambda run: run.precision)
        for precision in filter(by_precision.__contains__, PRECISIONS):
            runs = by_precision[precision]
            lines.append([f"{epsilon:g}", precision, final(runs, "key_bias_drift"), final(runs, "query_bias_drift")])
    legend = f"The RMS change in {section.records[0].budget} updates: the mean over seeds, and its range."
    return markdown_blocks(markdown_table(lines), f"{markdown_text(f'{legend} {section.caption}')}\n")


def page_parts(evidence: Evidence) -> tuple[dict[str, str], list[Plot], dict[str, str]]:
    """What fills real-size.md, its pictures, and by file name the page of each checkpoint."""
    checkpoints = list(evidence.atlas.values())
    tuned = [section for section in evidence.on_grid if section.records[0].recipe == FINETUNING]
    by_layer = Plot(
        "atlas.svg",
        "Headroom by layer. In the shaded band fp16 overflows.",
        as_svg(partial(atlas.picture, checkpoints)),
    )
    curves = [
        Plot(
            f"held-out-{section.slug}.svg", "The held-out loss of each run.", as_svg(partial(held_out_curves, section))
        )
        for section in tuned
    ]
    whole = [
        [name, str(each.utterances), *(each.wer_text(Arm(precision)) for precision in PRECISIONS), each.hardware]
        for name, each in evidence.whole.items()
    ]
    parts = {
        "atlas": markdown_blocks(atlas.table(checkpoints), by_layer.markdown("tables/")),
        "links": ", ".join(f"[{name}](tables/{name}.md)" for name in evidence.atlas),
        "whole": markdown_table([["checkpoint", "utterances", *PRECISIONS, "hardware"], *whole]),
        "finetuning": markdown_blocks(*map(finetuning_table, tuned)),
        "curves": markdown_blocks(*(plot.markdown("tables/") for plot in curves)),
        "drift": markdown_blocks(*map(drift_table, sections(evidence.drift))),
    }
    pages = {f"{name}.md": f"# {markdown_text(each.model)}\n\n{each.page()}" for name, each in evidence.atlas.items()}
    return parts, [by_layer, *curves], pages
