"""Each rule of a verdict, on records that are made up to sit on either side of it."""

import json
from pathlib import Path

import pytest

from nanbench.bench.report.verdicts import ENOUGH_SEEDS

RECORDS = Path(__file__).parents[3] / "results/records"


def runs(variant, failed, of=5, precision="fp16", **changes):
    common = {"variant": variant, "precision": precision, "budget": 9, **changes}
    return [common | {"seed": seed, "outcome": "diverged" if seed < failed else "finished"} for seed in range(of)]


def scored(wrong):
    tally = [[0, 5, 100 - wrong], [1, 5, wrong]]
    return {"scores": [{"split": "test", "subset": None, "condition": "clean", "reading": "beam", "tally": tally}]}


def item(files, name):
    return next((line.partition(":** ")[2] for line in files["README.md"].splitlines() if f"**{name}" in line), None)


def table(files, first):
    """The cells of the first table whose header starts so."""
    text = files["README.md"].partition(f"| {first}")[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]


def test_a_remedy_works_only_if_its_interval_is_clear_of_the_failures(report):
    files = report(
        *runs("reported", 5),
        *runs("fixed", 0),
        *runs("clip", 1),
        *runs("few", 0, of=2),
        *runs("reported", 0, precision="bf16"),
    )
    assert item(files, "NaN in fp16").startswith("reproduced at the nominal rate")
    assert [line[:3] for line in table(files, "remedy")] == [
        ["none", "", "5/5"],
        ["fixed", "prevents it", "0/5"],
        ["bf16", "prevents it", "0/5"],
        ["clip", "still fails", "1/5"],
        ["few", "undecided", "0/2"],
    ]
    assert table(files, "recipe") == [
        ["avec_ao", "fixed in fp16", "reproduced at the nominal rate", "5/5", "", "fixed, bf16", "clip"]
    ]


UNLEARNED = {"learned": False}


def test_staying_finite_is_no_cure_and_no_advice_until_some_run_shows_that_it_learns(report):
    short = [*runs("reported", 5, **UNLEARNED), *runs("fixed", 0, **UNLEARNED)]
    files = report(*short)
    assert table(files, "remedy")[1][:2] == ["fixed", "stays finite, not shown to learn"]
    assert item(files, "Use") == "nothing is shown to hold."
    assert "not learned" in files["summary.txt"] and " ok" not in files["summary.txt"]
    assert item(report(*short, {"precision": "fp16"}), "Use") == "fixed in fp16."


def test_a_healthy_run_at_the_nominal_rate_does_not_vouch_for_a_stressed_one(report):
    stressed = [*runs("reported", 5, stress=30, **UNLEARNED), *runs("fixed", 0, stress=30, **UNLEARNED)]
    assert item(report(*stressed, {"precision": "fp16"}), "Use") == "nothing is shown to hold."


def test_cpus_share_outcomes_and_wers_but_never_a_speed(report):
    files = report({"hardware": "A, 1 thread"}, {"hardware": "B, 1 thread", "seed": 1})
    assert all("Hardware: A, 1 thread; B, 1 thread." in files[name] for name in ("wer.md", "nan_incidence.md"))
    assert "n=2" in files["wer.md"] and "A, 1 thread; B" not in files["throughput.md"] + files["throughput.csv"]


def test_a_remedy_that_only_moves_the_failure_shows_when_and_where(report):
    def failing(variant, module, updates):
        cause = {"phase": "forward", "module": module, "op": "mm", "fails_in_fp32": False, "remedies": []}
        some = zip(runs(variant, 3, of=4), updates, strict=True)
        return [run | {"updates": count} | ({"diagnosis": cause} if run["seed"] < 3 else {}) for run, count in some]

    late = [run | {"reason": "the held-out loss is not finite"} for run in failing("fixed", "front", [9] * 4)]
    files = report(*failing("reported", "layers.2.scores", [4, 1, 2, 9]), *late)
    assert table(files, "remedy") == [
        ["none", "", "3/4", "2", "mm in layers.N.scores (forward)"],
        ["fixed", "still fails", "3/4", "9, in evaluation", "mm in front (forward)"],
    ]


@pytest.mark.parametrize(("failed", "prevents"), [(5, "fixed in bf16"), (0, "bf16")])
def test_the_fix_and_another_precision_are_judged_together_only_if_each_fails_alone(report, failed, prevents):
    in_bf16 = [*runs("reported", failed, precision="bf16"), *runs("fixed", 0, precision="bf16")]
    assert table(report(*runs("reported", 5), *runs("fixed", 5), *in_bf16), "recipe")[0][-2] == prevents


def test_advice_is_tallied_over_the_recipes_in_which_it_was_decided(report):
    tried = {"a": {"clip": 5, "fixed": 0}, "b": {"clip": 5, "fixed": 0, "rare": 0}, "c": {"clip": 0, "fixed": 0}}
    some = [
        run
        for recipe, remedies in tried.items()
        for variant, failed in (remedies | {"reported": 5}).items()
        for run in runs(variant, failed, recipe=recipe)
    ]
    undecided = [*runs("reported", 5, recipe="d"), *runs("clip", 0, of=1, recipe="d")]
    assert item(report(*some, *undecided), "Recipes in which") == "fixed, 3 of 3; clip, 1 of 3."


def test_it_is_reproduced_on_the_lowest_rung_that_fails_and_judged_on_the_surest(report):
    ladder = [
        run
        for stress, failed in ((1, 0), (10, 1), (30, 5), (100, 5))
        for run in runs("reported", failed, stress=stress)
    ]
    files = report(*ladder, *runs("fixed", 0, stress=30), *runs("clip", 0, stress=10), *runs("fixed", 5, stress=100))
    assert item(files, "NaN in fp16") == "reproduced under stress (×10)."
    assert "| ×10 | 9 | 1/5 |  | not run |  |\n| ×30 | 9 | 5/5 |  | 0/5 |  |" in files["README.md"]
    assert table(files, "recipe")[0][3:] == ["5/5 at ×30", "", "fixed", ""]
    assert sorted(name.split("-")[0] for name in files if name.endswith(".svg")) == ["incidence", "run", "survival"]


def test_a_survivor_shows_its_margin(report):
    files = report(
        *runs("reported", 0, peaks={"attention_score": 2047, "code_perplexity": 1e9}), *runs("reported", 0, stress=30)
    )
    assert item(files, "NaN in fp16").startswith("not reproduced up to ×30")
    assert item(files, "Margin") == "attention score 2,047 of 65,504 (5.0 bits)."


def test_a_score_that_is_held_in_fp32_is_no_margin(report):
    config = json.loads(next(RECORDS.glob("*/grid/w2v2_conformer/fixed-fp32-*")).read_text())["config"]
    files = report(*runs("reported", 0, config=config, peaks={"attention_score": 1e6, "activation": 2047}))
    assert item(files, "Margin") == "activation 2,047 of 65,504 (5.0 bits)."


@pytest.mark.parametrize(
    "other", [{"hardware": "H100"}, {"protocol": 3}, {"budget": 8}, {"overrides": {"batches.seconds": 1}}]
)
def test_a_remedy_is_never_judged_against_unlike_runs(report, other):
    files = report(*runs("reported", 5), *runs("fixed", 0, **other))
    assert table(files, "recipe")[0][-2:] == ["too few runs to tell", ""]


def test_a_greedy_wer_is_never_pooled_with_a_joint_searchs(report):
    def read(**errors):
        about = {"split": "test", "subset": None, "condition": "clean"}
        return {"scores": [about | {"reading": name, "tally": [[wrong, 10, 5]]} for name, wrong in errors.items()]}

    files = report(*runs("reported", 0), read(joint=1, greedy=3), read(greedy=5) | {"seed": 1})
    assert table(files, "with the fix")[0][1] == "40.0 (30.0–50.0) greedy, n=2"
    assert "WER 40.0%" in files["summary.txt"]
    assert "| joint | 5 of 89 | 10.0 (10.0–10.0), n=1 |" in files["wer.md"]


@pytest.mark.parametrize(("wrong", "finding"), [(12, "no difference shown"), (60, "worse")])
def test_a_wer_inside_its_interval_is_no_difference(report, wrong, finding):
    files = report(*runs("reported", 0), scored(10), scored(wrong) | {"precision": "fp16"})
    assert item(files, "WER of fixed in fp16").startswith(finding)


FAILING = [*runs("reported", 5, stress=10), *runs("reported", 0, precision="bf16", stress=10)]
FIXED = runs("fixed", 0, stress=10)


@pytest.mark.parametrize(
    ("records", "use"),
    [
        (runs("reported", 0, of=4), "reported in fp16"),
        (runs("reported", 0, of=3), "too few runs to tell"),
        ([*runs("reported", 5), *runs("reported", 5, precision="fp32")], "nothing is shown to hold"),
        ([*runs("reported", 5), *runs("reported", 0, precision="fp32")], "reported in fp32"),
        ([*FAILING, *FIXED], "fixed in fp16"),
        ([*FAILING, *FIXED[:2]], "reported in bf16"),
        ([*FAILING, *FIXED, *runs("fixed", 5, stress=30)], "fixed in fp16"),
        ([*FAILING, *FIXED, {"precision": "fp16", "outcome": "diverged"}], "reported in bf16"),
        ([*FAILING, *FIXED, scored(10), scored(12) | {"precision": "fp16"}], "fixed in fp16"),
        ([*FAILING, *FIXED, scored(10), scored(60) | {"precision": "fp16"}], "reported in bf16"),
    ],
)
def test_the_advice_is_the_first_choice_that_neither_fails_nor_costs_words(report, monkeypatch, records, use):
    monkeypatch.setattr("nanbench.bench.report.findings.plots", lambda *_: [])  # slow, and not what is asked here
    files = report(*records)
    assert table(files, "recipe")[0][1] == use
    assert item(files, "Use") == f"{use}."


def test_the_rules_name_the_fewest_seeds_that_can_show_a_remedy_to_work(report):
    def judged(seeds):
        return table(report(*runs("reported", seeds, of=seeds), *runs("fixed", 0, of=seeds)), "remedy")[1][1]

    assert [judged(ENOUGH_SEEDS - 1), judged(ENOUGH_SEEDS)] == ["undecided", "prevents it"]


def test_sections_of_one_size_and_corpus_are_told_apart_by_their_titles(report):
    def titles(*others):
        files = report(*(run for other in ({}, *others) for run in runs("reported", 0, **first | other)))
        return sorted(line[13:] for line in files["README.md"].splitlines() if line.startswith("## Evidence: "))

    first = {"hardware": "A, 1 thread"}
    assert titles() == ["tiny on grid"]
    assert titles({"hardware": "H100", "gpu": {}, "size": "paper"}) == ["paper on grid, H100", "tiny on grid"]
    assert titles({"hardware": "H100", "gpu": {}}) == ["tiny on grid, CPU", "tiny on grid, H100"]
    assert titles({"protocol": 3}) == ["tiny on grid, protocol 1", "tiny on grid, protocol 3"]
    splits = {name: {"utterances": 9, "seconds": 9, "lost": 0} for name in ("train", "test")}
    other_data = {"data": {"fingerprint": "ffff0000", "synthetic": False, "splits": splits}}
    assert titles(other_data) == ["tiny on grid, data 1ca7", "tiny on grid, data ffff"]


def test_single_finished_runs_give_their_wers_and_no_verdict(report):
    files = report({"variant": "reported", "precision": "fp16"}, {"recipe": "other"})
    assert table(files, "at the full budget") == [
        ["avec_ao", "reported", "not run", "not run", "20.0 (20.0–20.0), n=1"],
        ["other", "fixed", "20.0 (20.0–20.0), n=1", "not run", "not run"],
    ]
    assert "not reproduced" not in files["README.md"]


@pytest.mark.parametrize("other", [{"outcome": "diverged"}, {"budget": 9}, {"variant": "reported", "seed": 1}])
def test_a_failure_a_short_run_or_a_second_seed_brings_the_verdict_back(report, other):
    files = report({"variant": "reported", "precision": "fp16"}, {"precision": "fp16"} | other)
    assert "not reproduced" in files["README.md"] and not table(files, "at the full budget")


def test_runs_that_the_corrections_leave_alone_stand_beside_both_protocols_and_the_others_apart(report):
    whole = {"config": {"system": "mirgan", "half": "whole-model"}}
    old, new = runs("reported", 5, **whole), runs("reported", 2, protocol=2, **whole)
    lines = report(*old, *new, *runs("reported", 0, precision="fp32", **whole))["nan_incidence.md"].splitlines()
    counts = [[cell.split()[0] for cell in line.split("|")[-3:-1]] for line in lines if "| avec_ao" in line]
    assert counts == [["0/5", "5/5"], ["0/5", "2/5"]]
