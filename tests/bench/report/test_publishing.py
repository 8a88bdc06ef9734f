"""The parts of the published pages that no published record reaches yet."""

from dataclasses import replace
from pathlib import Path

import cited
import costs
import publish
import pytest
from evidence import Evidence

from nanbench.bench.config.protocol import PROTOCOL
from nanbench.bench.report.gpu_checks import Check, GpuChecks
from nanbench.bench.report.grouping import sections
from nanbench.bench.report.matrix import remedy_matrix
from nanbench.bench.report.reading import read_records
from nanbench.bench.report.speed import Speed, Timing
from nanbench.errors import InputError

NOTHING = Evidence([], [], [], [], {}, {})


def timing(variant, ratio, **changes):
    usual = {"precision": "fp32", "emulated": False, "finite": True, "peak_memory_mb": 100, "other_busy_cores": 0}
    return Timing(variant=variant, ratios=[ratio], audio_seconds_per_second=50, **usual | changes)


def speed(*timings, hardware="a CPU, 1 thread", gpu=None):
    about = {"recipe": "w2v2_conformer", "size": "tiny", "overrides": {}, "corpus": None, "stage": "training"}
    machine = {"hardware": hardware, "gpu": gpu, "versions": {}, "commit": None}
    return Speed(**about, **machine, batch_seconds=8, timings=[timing("reported", 1), *timings])


def test_a_cost_is_cited_only_if_timed_alone_in_real_arithmetic_and_each_machine_has_its_own_table():
    on_cpu = speed(
        timing("qk_norm", 0.9, peak_memory_mb=125),
        timing("clip", 0.5, other_busy_cores=1),
        timing("fixed", 0.5, precision="fp16", emulated=True),
        timing("wavlm", 2, finite=False),
    )
    on_gpu = speed(timing("fixed", 1.5, precision="fp16"), hardware="H100", gpu={})
    text = costs.remedy_costs(replace(NOTHING, speeds=[on_cpu, on_gpu]))
    assert [line for line in text.splitlines() if "Conformer" in line] == [
        "| query-key norm | wav2vec 2.0 Conformer | 0.90 (0.90–0.90) | 1.25 |",
        "| scores in fp32, in fp16 | wav2vec 2.0 Conformer | 1.50 (1.50–1.50) | 1.00 |",
    ]
    assert text.count("| remedy |") == 2


def test_a_gpus_checks_are_shown_with_or_without_its_speed():
    checks = [GpuChecks(hardware="H100", versions={}, checks=[Check(name="exp", found="fp16", expected="fp32")])]
    untimed, timed = (cited.of_gpus(replace(NOTHING, checks=checks, speeds=[speed(gpu=gpu)])) for gpu in (None, {}))
    assert "On H100, 0 of 1 checks" in untimed and "measure-gpu" in untimed
    assert "On H100, 0 of 1 checks" in timed and "measure-gpu" not in timed


def test_a_page_is_not_written_with_a_benchmark_that_is_missing(tmp_path):
    with pytest.raises(InputError, match="nothing named loop is published"):
        publish.fill(Path("docs/benchmarks.md"), {}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_newer_protocol_takes_over_a_recipes_cited_rows_only_once_it_has_them_all():
    runs = [run for run in read_records(list(publish.RESULTS.glob("records/*/grid/mirgan"))) if run.size == "tiny"]
    old = [run.model_copy(update={"protocol": 1}) for run in runs]
    new = [run.model_copy(update={"protocol": PROTOCOL}) for run in runs if run.precision != "fp32"]

    def rows(published):
        evidence = replace(NOTHING, everything=old + published)
        return [*cited.incidence(evidence).lines[1], *cited.wer(evidence).lines[1]]

    starred = rows([])
    assert "*" in "".join(starred) and all(starred)
    assert rows([run for run in new if run.is_short]) == starred
    assert rows([run for run in new if run.seed == 0]) == starred
    assert rows(new) == [text.rstrip("*") for text in starred]


def test_while_two_protocols_are_published_no_run_is_shown_twice():
    runs = [run for run in read_records(list(publish.RESULTS.glob("records/*/grid/avec_ao"))) if run.budget == 60]
    fixed = next(run for run in runs if (run.variant, run.precision) == ("fixed", "fp16"))
    changed = {"config": fixed.config | {"half": "whole-model"}, "settings_key": "other", "budget": 7}
    old, new = (fixed.model_copy(update=changed | {"protocol": number}) for number in (1, PROTOCOL))
    evidence = replace(NOTHING, everything=[*runs, old, new])

    assert publish.recipe_blocks(evidence)[0]["avec_ao"].count("### At the nominal rate") == 1
    for parts in (evidence.on_grid, sections(evidence.records)):
        assert "| bf16 | stays finite (5 of 5) |" in remedy_matrix(parts, linked=False)
