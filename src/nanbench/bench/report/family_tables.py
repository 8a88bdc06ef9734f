"""Ramps, and the verdicts on their forks, as tables."""

from nanbench.bench.config.schema import Ramp
from nanbench.bench.records import Record
from nanbench.bench.report.families import Effect, Family, Judged, Study, last_loss
from nanbench.bench.report.formats import markdown_blocks, markdown_table, markdown_text
from nanbench.bench.report.grouping import grouped
from nanbench.bench.report.margins import tightest
from nanbench.bench.report.words import births, span_text, variant_title

BITS_LEGEND = "Bits are the doublings left to fp16's limit at a fork's end, for the values that it still holds in fp16."


def rate_reached(ramp: Record) -> float:
    return Ramp(hold=ramp.config["ramp"]["hold"]).rise(ramp.stress, ramp.updates, ramp.budget)


def effect_text(judged: list[Judged]) -> str:
    parts = []
    for _, some in sorted(grouped(judged, lambda each: each.rank).items()):
        effect = some[0].effect
        rider = f" by {span_text(each.delay or 0 for each in some)} updates" if effect == Effect.DELAYS else ""
        if some[0].is_narrow:
            rider = " with under 1 bit left"
        parts.append(f"{effect}{rider}" + f" ({len(some)} of {len(judged)})" * (len(judged) > 1))
    return "; ".join(parts)


def remedy_lines(study: Study) -> list[list[str]]:
    lines = [["fork", "verdict", "held-out loss at its end", "bits left"]]
    for change, judged in study.remedies.items():
        losses = [loss for each in judged if each.delay is None and (loss := last_loss(each.run)) is not None]
        bits = [each.bits for each in judged if each.bits is not None]
        lines.append(
            [change.title(study.first.recipe), effect_text(judged), span_text(losses, ".2f"), span_text(bits, ".1f")]
        )
    return lines


def _ramp_line(family: Family) -> list[str]:
    ramp, loss = family.parent, last_loss(family.parent)
    margin = tightest(ramp) if ramp.precision == "fp16" else None
    return [
        f"{variant_title(ramp.recipe, ramp.variant)}, {ramp.precision}",
        str(ramp.seed),
        f"{ramp.updates} (×{rate_reached(ramp):.1f})",
        "" if loss is None else f"{loss:.2f}" + ("" if ramp.has_learned else ", not learned"),
        births([ramp]) or ramp.reason or "" if family.failure else "no NaN" + f"; {margin}" * bool(margin),
        f"no: {family.objection}" if family.objection else "yes",
    ]


def ramp_table(found: list[Study]) -> str:
    header = ["ramp", "seed", "updates (rate reached)", "last held-out loss", "ended in", "counts"]
    lines = [_ramp_line(family) for study in found if study.first.is_ramp for family in study.families]
    return markdown_table([header, *lines])


def verdict_sentence(study: Study) -> str:
    failures, runs = study.failures, len(study.families)
    if not failures:
        return "no NaN"
    count, place = f" in {len(failures)} of {runs} runs" * (runs > 1), births(failures)
    start = f"NaN in {failures[0].precision}{count}" + f", born in {place}" * bool(place)
    if not study.counted:
        objection = next(family.objection for family in study.families if family.failure)
        return f"{start}. No remedy is judged, as {objection}"
    cures = "; ".join(
        change.title(study.first.recipe) + " (narrowly)" * any(each.is_narrow for each in study.remedies[change])
        for change in study.cures
    )
    return f"{start}. Cured by: {cures or 'nothing that was tried'}"


def studies_text(found: list[Study]) -> str:
    """Of one recipe."""
    blocks = [ramp_table(found)]
    for study in found:
        if study.failures:
            title = variant_title(study.first.recipe, study.first.variant)
            blocks += [
                markdown_text(f"{title[0].upper()}{title[1:]}: {verdict_sentence(study)}.") + "\n",
                markdown_table(remedy_lines(study)),
            ]
    return markdown_blocks(*blocks, f"{BITS_LEGEND}\n" * any(study.counted for study in found))
