"""The tables of the `real_size` suite: fine-tuning a published checkpoint, and the drift of a key bias."""

from functools import partial
from statistics import fmean

import atlas
from evidence import Evidence

from nanbench.bench.analysis.grouping import Section, grouped, sections
from nanbench.bench.config.protocol import PRECISIONS
from nanbench.bench.records import Record
from nanbench.bench.report.captions import source
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.plots import Plot, as_svg
from nanbench.bench.report.pretrained import Arm
from nanbench.bench.report.table import Table

BASE = "wav2vec2-base-960h"


def drift_table(section: Section) -> str:
    def final(runs: list[Record], name: str) -> str:
        values = [value for run in runs if (value := run.curves[name][-1]) is not None]
        return f"{fmean(values):.2g} ({min(values):.2g}–{max(values):.2g})"

    lines = []
    for epsilon, some in sorted(grouped(section.runs, lambda run: run.config["optimiser"]["epsilon"]).items()):
        by_precision = grouped(some, lambda run: run.precision)
        for precision in filter(by_precision.__contains__, PRECISIONS):
            runs = by_precision[precision]
            lines.append([f"{epsilon:g}", precision, final(runs, "key_bias_drift"), final(runs, "query_bias_drift")])
    legend = f"The RMS change in {section.runs[0].budget} updates: the mean over seeds, and its range."
    header = ["Adam's epsilon", "precision", "key bias", "query bias"]
    return Table("Drift", header, lines, f"{legend} {source(section.runs, section.protocol)}").markdown


def page_parts(evidence: Evidence) -> tuple[dict[str, str], list[Plot], dict[str, str]]:
    """What fills real-size.md, its pictures, and by file name the page of each checkpoint."""
    checkpoints = list(evidence.atlas.values())
    by_layer = Plot(
        "atlas.svg",
        "Headroom by layer. In the shaded band fp16 overflows.",
        as_svg(partial(atlas.picture, checkpoints)),
    )
    whole = [
        [name, str(each.utterances), *(each.wer_text(Arm(precision)) for precision in PRECISIONS), each.hardware]
        for name, each in evidence.whole.items()
    ]
    parts = {
        "atlas": markdown_blocks(atlas.table(checkpoints), by_layer.markdown("tables/")),
        "links": ", ".join(f"[{name}](tables/{name}.md)" for name in evidence.atlas),
        "whole": markdown_table([["checkpoint", "utterances", *PRECISIONS, "hardware"], *whole]),
        "finetuning": markdown_blocks(*(table.markdown for table in evidence.finetuning.chapters["remedies"].tables)),
        "cosine": evidence.atlas[BASE].cosine_text(Arm("bf16")),
        "mended_cosine": evidence.atlas[BASE].cosine_text(Arm("bf16", mended=True)),
        "drift": markdown_blocks(*map(drift_table, sections(evidence.drift))),
    }
    pages = {f"{name}.md": f"# {markdown_text(each.model)}\n\n{each.page()}" for name, each in evidence.atlas.items()}
    return parts, [by_layer], pages
