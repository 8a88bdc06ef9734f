"""The tables of the `real_size` suite: fine-tuning a published checkpoint, and the drift of a key bias."""

from statistics import fmean

from matplotlib.figure import Figure

from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.grouping import Section, grouped
from nanbench.bench.report.plots import COLOURS
from nanbench.bench.report.statistics import comparable_errors, wer_over_seeds, wilson_interval

FINETUNING = "w2v2_finetune"


def belongs(record: Record) -> bool:
    return record.recipe == FINETUNING or bool(record.config.get("drift"))


def finetuning_table(section: Section) -> str:
    lines = [["variant", "precision", "diverged (95% interval, %)", "held-out loss", "WER by seed, %", "WER, %"]]
    for row in section.rows:
        for precision, runs in row.runs.items():
            failed, errors = sum(run.outcome == "diverged" for run in runs), comparable_errors(runs)[1]
            losses = [run.held_out.loss for run in runs if run.held_out and run.held_out.loss is not None]
            lines.append(
                [
                    row.labelled(row.overrides)["variant"],
                    precision,
                    "{}/{} ({:.0f}–{:.0f})".format(failed, len(runs), *wilson_interval(failed, len(runs))),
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
                axes.plot(*(zip(*points, strict=True) if points else ([], [])), color=COLOURS[precision], label=label)
        axes.set(title=variant, xlabel="update", yscale="log")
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
