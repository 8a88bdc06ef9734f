"""What each remedy costs in time and memory, from `nanbench speed`."""

from collections.abc import Iterator

from evidence import Evidence

from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.grouping import grouped
from nanbench.bench.report.speed import IDLE_CORES, Speed, Timing
from nanbench.bench.report.words import recipe_title, span_text, variant_title


def _is_citable(timing: Timing) -> bool:
    return timing.finite and not timing.emulated and (timing.other_busy_cores or 0) <= IDLE_CORES


def _lines(speed: Speed) -> Iterator[list[str]]:
    baseline, *others = speed.timings
    for timing in filter(_is_citable, others):
        words = variant_title(speed.recipe, timing.variant)
        words += f", in {timing.precision}" * (timing.precision != baseline.precision)
        memory = timing.peak_memory_mb / baseline.peak_memory_mb
        yield [words, recipe_title(speed.recipe), str(timing.ratio), f"{memory:.2f}"]


def remedy_costs(evidence: Evidence) -> str:
    """A table for each machine."""
    speeds = [speed for speed in evidence.speeds if _is_citable(speed.timings[0])]
    blocks = []
    for (hardware, size, corpus, variant, precision), some in grouped(
        speeds, lambda each: (each.hardware, each.size, each.corpus, each.timings[0].variant, each.timings[0].precision)
    ).items():
        header = ["remedy", "recipe", "speed (95% interval)", "memory"]
        noise = span_text((speed.timings[0].ratio.value for speed in some), ".2f")
        caption = (
            f"As multiples of {variant} in {precision}, whose speed against itself was {noise}. "
            f"Size {size}; {corpus or 'made-up'} batches; seed 0; {hardware}."
        )
        if table := markdown_table([header, *(line for speed in some for line in _lines(speed))]):
            blocks += [table, f"{markdown_text(caption)} Made by `nanbench speed`.\n"]
    return markdown_blocks(*blocks)
