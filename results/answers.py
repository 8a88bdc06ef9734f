"""The figures in the sentences of results/parts/, and the checks that those sentences still hold."""

import math
from collections import Counter
from collections.abc import Iterable
from statistics import fmean, median

from evidence import FINETUNING, Evidence, claim

from nanbench.bench.records import Record
from nanbench.bench.report.families import IN_FP32, RESTART, Change, Effect, Judged, is_healthy
from nanbench.bench.report.family_tables import rate_reached
from nanbench.bench.report.grouping import grouped
from nanbench.bench.report.pretrained import Arm
from nanbench.bench.report.statistics import comparable_errors, wer_over_seeds, wilson_interval
from nanbench.bench.report.verdicts import Difference, failures
from nanbench.bench.report.words import births, span_text

BASE = "wav2vec2-base-960h"
_BY_SCORES = ("w2v2_conformer", "speech2c")  # whose ramps end in the attention scores
_SCALINGS = (Change("scale_first"), Change("wavlm"))
_TWIN = Change("centred_keys", "fp32")  # the control again, but for its round-off


def _how_many(outcomes: Iterable[bool]) -> str:
    counts = Counter(outcomes)
    return f"{counts[True]} of {counts.total()}"


def _share(judged: list[Judged], effect: Effect) -> str:
    return _how_many(each.effect == effect for each in judged)


def _failed(judged: list[Judged]) -> str:
    return _how_many(each.delay is not None for each in judged)


def _diverged(runs: list[Record]) -> str:
    return _how_many(run.outcome == "diverged" for run in runs)


def _failed_in_attention(run: Record) -> bool:
    return "in the attention" in births([run])


def _bits(judged: list[Judged]) -> list[float]:
    return [each.bits for each in judged if each.bits is not None]


def _ramps(evidence: Evidence) -> dict[str, str]:
    espnet = [run for run in evidence.records if run.recipe == "espnet_conformer" and run.is_ramp]
    claim(any(map(_failed_in_attention, espnet)), "under a fast ramp ESPnet's Conformer overflows in its attention")
    claim(not any(run.has_learned for run in failures(espnet)), "ESPnet's Conformer did not fail once it had learned")
    voicebox = [run for run in evidence.records if run.recipe == "voicebox" and run.is_ramp]
    claim({run.seed for run in espnet + voicebox} == {0}, "the ramps of Voicebox and ESPnet have one seed")
    claim(not max(voicebox, key=lambda run: run.stress).has_learned, "Voicebox's faster ramp failed before it learned")
    mirgan = grouped(evidence.ramps["mirgan"].families, lambda family: family.parent.has_learned)
    claim(all(family.failure for family in mirgan[False]), "MIR-GAN's other ramps failed before they had learned")
    claim(all(rate_reached(run) == 1 for run in evidence.ramps["mirgan"].failures), "MIR-GAN fails at a held rate")
    words = {}
    for recipe, study in evidence.ramps.items():
        learned = [run for run in study.failures if run.has_learned]
        ends = [family.failure or family.parent for family in study.families]
        words |= {
            f"{recipe}_in_attention": _how_many(run in learned and _failed_in_attention(run) for run in ends),
            f"{recipe}_ramps": _how_many(run in learned for run in ends),
            f"{recipe}_updates": span_text((run.updates for run in learned), ","),
            f"{recipe}_rate": span_text(map(rate_reached, learned), ".0f"),
            f"{recipe}_born": births(learned),
        }
    return words


def _whole_ramps(evidence: Evidence) -> dict[str, str]:
    """Speech2C's, under one remedy from the first update."""
    ramps = [run for run in evidence.records if run.recipe == "speech2c" and run.is_ramp]
    normed = [run for run in ramps if run.variant == "qk_norm"]
    healthy = list(filter(is_healthy, normed))
    claim(healthy, "with query-key norm it reached the ramp's end")
    words = {
        "normed_score": f"{math.ceil(max(run.peaks['attention_score'] for run in healthy))}",
        "normed_rate": span_text(map(rate_reached, healthy), ".0f"),
        "normed_learned": _how_many(map(is_healthy, normed)),
    }
    for precision in ("bf16", "fp32"):
        runs = [run for run in ramps if run.precision == precision]
        collapsed = [run.outcome != "diverged" and not run.has_learned for run in runs]
        claim(any(collapsed), f"in {precision} from the start it stayed finite but collapsed")
        words[f"{precision}_collapses"] = _how_many(collapsed)
    return words


def _chance(evidence: Evidence) -> dict[str, str]:
    """Over every failure that was forked, since counting only those that fp32 survived flatters fp32."""
    forked = [family.changed for recipe in _BY_SCORES for family in evidence.ramps[recipe].families if family.forks]

    def healthy(*changes: Change) -> int:
        return sum(is_healthy(forks[change]) for forks in forked for change in changes if change in forks)

    twins = [(forks[IN_FP32], forks[_TWIN]) for forks in forked if _TWIN in forks]
    disagree = [is_healthy(control) != is_healthy(twin) for control, twin in twins]
    claim(any(disagree), "one fork's verdict is partly chance")
    counts = {
        "fp32": healthy(IN_FP32),
        "scaled": healthy(*_SCALINGS),
        "clipped": healthy(Change("clip_asr")),
        "wide": healthy(Change("fixed")),
        "bf16": healthy(Change("", "bf16")),
    }
    lows, highs = zip(*(wilson_interval(count, len(forked)) for count in counts.values()), strict=True)
    claim(max(lows) < min(highs), "the intervals of these shares all overlap")
    words = {f"{name}_healthy": str(count) for name, count in counts.items()}
    return words | {"forked": str(len(forked)), "twins_disagree": _how_many(disagree)}


def _score_remedies(evidence: Evidence) -> dict[str, str]:
    def forks(*changes: Change) -> list[Judged]:
        studies = (evidence.ramps[recipe] for recipe in _BY_SCORES)
        return [each for study in studies for change in changes for each in study.remedies.get(change, [])]

    scaled, wide, bf16 = forks(*_SCALINGS), forks(Change("fixed")), forks(Change("", "bf16"))
    clipped, larger = forks(Change("clip_asr")), forks(Change("large_batch_asr"))
    families = [family for recipe in _BY_SCORES for family in evidence.ramps[recipe].families]
    counted = [family.failure for family in families if not family.objection]
    claim(all(map(_failed_in_attention, counted)), "those that count are all in the attention")
    claim(all(each.delay is None for each in scaled + wide + bf16), "scaling, fp32 scores and bf16 all stay finite")
    claim(median(_bits(clipped)) < 1, "clipping leaves the scores at the limit")
    claim(min(_bits(scaled)) > max(_bits(clipped + larger)), "scaling leaves more headroom than the usual advice")
    return {
        "counted": str(len(counted)),
        "conformer_counted": str(len(evidence.ramps["w2v2_conformer"].counted)),
        "wrecked": str(sum(bool(family.forks and family.objection) for family in families)),
        "fork_updates": span_text(each.run.updates - each.run.parent.update for each in scaled),
        "scaled_cures": _share(scaled, Effect.CURES),
        "scaled_bits": span_text(_bits(scaled), ".0f"),
        "wide_cures": _share(wide, Effect.CURES),
        "bf16_hides": _share(bf16, Effect.HIDES),
        "clipped_cures": _share(clipped, Effect.CURES),
        "clipped_bits": f"{median(_bits(clipped)):.1f}",
        "larger_fails": _failed(larger),
        "restart_fails": _failed(forks(RESTART)),
        "keys_fail": _failed(forks(Change("no_key_bias"), Change("centred_keys"))),
    }


def _gradients(evidence: Evidence) -> dict[str, str]:
    lines = next(each.lines for each in evidence.benchmarks if each.name == "ramp-fidelity")
    medians = {name: float(middle) for name, middle, *_ in lines[1:]}
    claim(min(medians, key=medians.__getitem__) == "bf16", "before an overflow, bf16's gradient is the least true")
    return {"bf16_astray": next(line[-1] for line in lines if line[0] == "bf16")}


def _saturation(evidence: Evidence) -> dict[str, str]:
    remedies = evidence.ramps["mirgan"].remedies
    return {
        "logits_cures": _share(remedies[Change("fixed")], Effect.CURES),
        "mirgan_bf16_fails": _failed(remedies[Change("", "bf16")]),
    }


def _from_scratch(evidence: Evidence) -> dict[str, str]:
    avec = evidence.from_scratch["avec_ao"].nominal
    assert avec
    verdicts = [verdict for recipe, verdict in evidence.from_scratch.items() if recipe != FINETUNING]
    costs = Counter(verdict.wer_cost("fixed", half).finding for verdict in verdicts for half in ("bf16", "fp16"))
    claim(
        costs.keys() <= {Difference.NONE_SHOWN, Difference.BETTER},
        "with the fix, half precision is not shown to cost words",
    )
    seeds = [len(verdict.full_runs("fixed", half)) for verdict in verdicts for half in ("bf16", "fp16")]
    claim(median(seeds) == 1, "most WERs rest on one seed")
    claim(max(run.updates for run in failures(avec.reported)) == 0, "AVEC fails on its first update")
    return {
        "avec_fails": _diverged(avec.reported),
        "avec_fixed_fails": _diverged(avec.runs("fixed", "fp16")),
        "comparisons": str(costs.total()),
    }


def _checkpoints(evidence: Evidence) -> dict[str, str]:
    base, whole, mended = evidence.atlas[BASE], evidence.whole[BASE], evidence.whole[f"{BASE}-mended"]
    unsafe = [name for name, each in evidence.atlas.items() if each.readings["fp16"].nonfinite]
    claim(unsafe == ["parakeet-ctc-0.6b", BASE], "Parakeet and wav2vec2-base are the two that are NaN in fp16")
    claim(not base.readings["fp16 fused"].nonfinite, "fused attention keeps wav2vec2-base finite")
    claim(not any(each.readings["bf16"].nonfinite for each in evidence.atlas.values()), "all are finite in bf16")
    return {
        "checkpoints": str(len(evidence.atlas)),
        "base_bf16": base.cosine_text(Arm("bf16")),
        "base_bf16_mended": base.cosine_text(Arm("bf16", mended=True)),
        "base_fp16_mended": base.cosine_text(Arm("fp16", mended=True)),
        "base_fp32_wer": whole.wer_text(Arm("fp32"), interval=False),
        "base_mended_wer": mended.wer_text(Arm("fp16"), interval=False),
        "base_gradient_clips": str(len(base.gradients.clips)),
        "base_utterances": str(mended.utterances),
    }


def _finetuning(evidence: Evidence) -> dict[str, str]:
    verdict = evidence.from_scratch[FINETUNING]
    arms = {
        arm: comparable_errors(verdict.full_runs(*arm))[1]
        for arm in (("reported", "fp32"), ("reported", "bf16"), ("fixed", "bf16"), ("fixed", "fp16"))
    }
    _, lows, highs = zip(*map(wer_over_seeds, arms.values()), strict=True)
    claim(max(lows) < min(highs), "the intervals of the other arms that trained overlap")
    fp32_high = wer_over_seeds(arms["reported", "fp32"])[2]
    for variant in ("fused", "fp32_scores"):
        errors = comparable_errors(verdict.full_runs(variant, "fp16"))[1]
        claim(len(errors) == 1 and wer_over_seeds(errors)[1] > fp32_high, f"in one seed {variant} is worse than fp32")
    pairs = zip(arms["reported", "bf16"], arms["fixed", "bf16"], strict=True)
    claim(all(bent.wer > mended.wer for bent, mended in pairs), "bf16 as published had the higher WER in each seed")
    worst = max(verdict.full_runs("fixed", "fp16"), key=lambda run: run.wer or 0)
    finite = [worst, *verdict.full_runs("fused", "fp16"), *verdict.full_runs("fp32_scores", "fp16")]
    claim({run.seed for run in finite} == {worst.seed}, "on their seed, dropping the biases also did worst")
    return {
        "finetuning_skips": span_text(run.skipped_updates for run in finite),
        "finetuning_budget": str(worst.budget),
    }


def _check_drift(evidence: Evidence) -> None:
    runs = grouped(evidence.drift, lambda run: (run.config["optimiser"]["epsilon"] > 1e-6, run.precision))
    key, query = (
        {arm: fmean(run.curves[f"{name}_bias_drift"][-1] for run in some) for arm, some in runs.items()}
        for name in ("key", "query")
    )
    claim(all(key[False, half] > query[False, half] for half in ("bf16", "fp16")), "it moves further than a true bias")
    claim(100 * key[True, "fp32"] < key[True, "fp16"] < key[True, "bf16"] < key[False, "bf16"], "epsilon slows it")


def _check_recipe_pages(evidence: Evidence) -> None:
    def interval(recipe: str, variant: str, precision: str = "fp32") -> tuple[float, float]:
        return wer_over_seeds(comparable_errors(evidence.from_scratch[recipe].full_runs(variant, precision))[1])[1:]

    for recipe in _BY_SCORES:
        lows, highs = zip(interval(recipe, "fixed"), interval(recipe, "no_pretraining"), strict=True)
        claim(max(lows) < min(highs), f"pre-training {recipe} is not shown to matter")
    claim(interval("voicebox", "reported")[0] > interval("voicebox", "fixed")[1], "Voicebox's fix helps in fp32 too")
    for variant, is_worse in (("reported", True), ("fixed", False)):
        is_apart = interval("voicebox", variant, "fp16")[0] > interval("voicebox", variant)[1]
        claim(is_apart == is_worse, "only Voicebox as reported is worse in fp16")
    forks = [fork for family in evidence.ramps["speech2c"].families for fork in family.forks]
    claim(median(fork.wer for fork in forks if fork.wer) > 90, "Speech2C's joint search mostly has a WER near 100%")


def figures(evidence: Evidence) -> dict[str, str]:
    _check_drift(evidence)
    _check_recipe_pages(evidence)
    parts = (
        _ramps,
        _whole_ramps,
        _chance,
        _score_remedies,
        _gradients,
        _saturation,
        _from_scratch,
        _checkpoints,
        _finetuning,
    )
    return {name: text for part in parts for name, text in part(evidence).items()}
