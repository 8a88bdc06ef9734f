"""What fills real-size.md: the atlas, fine-tuning a published checkpoint, the scaling law, and a key bias's drift."""

from functools import partial
from statistics import fmean, median
from typing import Any

import atlas
from evidence import FINETUNING, Evidence

from nanbench.bench.analysis.grouping import grouped
from nanbench.bench.analysis.statistics import wers
from nanbench.bench.config.protocol import BF16_TRUE, PRECISIONS, PROTOCOL
from nanbench.bench.records import Record
from nanbench.bench.report.captions import data_note, hardware_note
from nanbench.bench.report.formats import markdown_text
from nanbench.bench.report.plots import Plot, as_svg
from nanbench.bench.report.table import Table


def drift_table(runs: list[Record]) -> Table:
    lines = []
    for epsilon, some in sorted(grouped(runs, lambda run: run.config["optimiser"]["epsilon"]).items()):
        for precision in PRECISIONS:
            seeds = [run for run in some if run.precision == precision]
            drifts = [_final_text(seeds, curve) for curve in ("key_bias_drift", "query_bias_drift")]
            lines.append([f"{epsilon:g}", precision, *drifts])
    caption = f"The RMS change in {runs[0].budget} updates: the mean over seeds, and its range. {data_note(runs)}"
    return Table("Drift", ["Adam's epsilon", "precision", "key bias", "query bias"], lines, caption)


def _final_text(runs: list[Record], curve: str) -> str:
    values = [run.curves[curve][-1] or 0 for run in runs]
    return f"{fmean(values):.2g} ({min(values):.2g}–{max(values):.2g})"


def bf16_true_runs(evidence: Evidence, variant: str, rate: float) -> list[Record]:
    """Returns those that fine-tune the published checkpoint."""
    runs = [run for row in evidence.rows(FINETUNING) for run in row.at(variant, BF16_TRUE)]
    return [run for run in runs if f"{run.peak_rate:g}" == f"{rate:g}"]


def bf16_true_wer(evidence: Evidence, variant: str, rate: float) -> str:
    return f"{median(wers(bf16_true_runs(evidence, variant, rate))):.0f}%"


def headroom_plot(evidence: Evidence) -> Plot:
    legend = "Headroom by layer. In the shaded band fp16 overflows."
    return Plot("atlas.svg", legend, as_svg(partial(atlas.picture, list(evidence.atlas.values()))))


def page_parts(evidence: Evidence) -> dict[str, Any]:
    checkpoints = list(evidence.atlas.values())
    in_bf16_true = [run for run in evidence.main.measured.records if run.precision == BF16_TRUE]
    runs = [*evidence.finetuning.measured.records, *evidence.drift, *evidence.scaling, *in_bf16_true]
    return {
        "hardware": hardware_note(runs, PROTOCOL),
        "overview": atlas.overview(checkpoints),
        "cosines": atlas.cosines(checkpoints),
        "wers": atlas.wers(evidence.whole),
        "links": ", ".join(f"[{name}](tables/{name}.md)" for name in evidence.atlas),
        "finetuning": evidence.finetuning.chapters["remedies"].tables[0].without_hardware(),
        "drift": drift_table(evidence.drift),
    }


def layer_pages(evidence: Evidence) -> dict[str, str]:
    """Returns each checkpoint's page, by its file name."""
    pages = {}
    for name, measured in evidence.atlas.items():
        title = markdown_text(measured.model)
        pages[f"{name}.md"] = f"# {title}\n\n{markdown_text(measured.caption)}\n\n{measured.layers_table()}"
    return pages
