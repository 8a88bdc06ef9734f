"""Each rule for a ramp's forks, on records that are made up to sit on either side of it."""

import pytest

from nanbench.bench.config.cell import Cell

# avec_ao's healthy loss is 0.031. From this baseline a run has learned below 0.781, and a cure may trail by 0.3.
BASELINE = 3.031


def run(variant="reported", precision="fp16", *, died=None, loss=0.3, seed=0, is_fork=True, **settings):
    overrides = {"ramp.window": 100} | {key.replace("__", "."): value for key, value in settings.items()}
    cell = Cell.of("avec_ao", variant, precision, stress=20, seed=seed, overrides=overrides)
    return {
        **{
            name: getattr(cell, name)
            for name in ("variant", "precision", "stress", "seed", "settings_key", "overrides")
        },
        "key": f"fork-{cell.key}" if is_fork else f"ramp{seed}",
        "parent": {"key": f"ramp{seed}", "update": 900} if is_fork else None,
        "config": cell.config.model_dump(mode="json") | ({"stop_at": 1100 + seed} if is_fork else {}),
        "outcome": "diverged" if died else "finished",
        "updates": died or 1100,
        "held_out": {"loss": loss, "baseline": "unit frequencies", "baseline_loss": BASELINE},
        "held_out_curve": [[900, 0.3], [1000, loss]],
        "curves": {"update": [950, 1000], "attention_score": [1, 2047]},
    }


def ramp(**changes):
    return run(**{"died": 1000, "is_fork": False} | changes)


@pytest.fixture
def verdicts(report):
    def judge(*records):
        rows = report(*records)["README.md"].partition("| fork | verdict")[2].partition("\n\n")[0].splitlines()[2:]
        return {cells[0]: cells[1] for row in rows for cells in [row.strip("| ").split(" | ")]}

    return judge


@pytest.mark.parametrize(
    ("fork", "verdict"),
    [
        ({"loss": 0.59}, "cures"),
        ({"loss": 0.61}, "only hides it"),
        ({"died": 1041}, "delays it by 41 updates"),
        ({"died": 1040}, "does nothing"),
        ({"died": 950}, "does nothing"),
    ],
)
def test_a_fork_is_held_against_fp32_and_against_a_mere_restart(verdicts, fork, verdict):
    found = verdicts(
        ramp(), run(died=1000), run(died=1040, reshuffled=True), run(precision="fp32"), run("adamw", **fork)
    )
    assert found == {
        "AdamW": verdict,
        "fp32": "cures",
        "a restart on other batches": "delays it by 40 updates",
        "unchanged": "does nothing",
    }


def test_a_fork_that_has_not_learned_is_no_cure_however_near_the_control(verdicts):
    assert verdicts(ramp(), run(precision="fp32", loss=0.77), run("adamw", loss=0.79))["AdamW"] == "only hides it"


def test_a_lower_rate_that_survives_is_not_judged(verdicts):
    found = verdicts(ramp(), run(precision="fp32"), run(optimiser__rate_factor=0.5))
    assert found["optimiser.rate_factor=0.5"] == "undoes the ramp"


@pytest.mark.parametrize(
    ("records", "why"),
    [
        ([ramp(loss=0.79), run(precision="fp32")], "it had not learned"),
        ([ramp()], "it has no control in fp32"),
        ([ramp(), run(precision="fp32", loss=0.79)], "its control in fp32 is not healthy either"),
        ([ramp(), run(precision="fp32", died=1050)], "its control in fp32 is not healthy either"),
    ],
)
def test_a_failure_that_does_not_count_judges_no_remedy(report, records, why):
    files = report(*records, run("adamw"))
    assert f"| no: {why} |" in files["README.md"] and "| fork | verdict" not in files["README.md"]
    assert "Cured by" not in files["summary.txt"]


def test_where_the_code_fails_in_fp32_too_the_fix_in_fp32_is_the_control(verdicts):
    found = verdicts(ramp(), run(precision="fp32", died=1050), run("fixed", "fp32"), run("fixed"))
    assert (found["fp32"], found["the mask added out of place"]) == ("delays it by 50 updates", "cures")


def test_seeds_pool_though_their_forks_stop_at_different_updates_and_a_cure_must_hold_in_all(report):
    files = report(
        *(each for seed in range(2) for each in (ramp(seed=seed), run(precision="fp32", seed=seed))),
        run("adamw"),
        run("adamw", died=1020, seed=1),
    )
    assert "| AdamW | cures (1 of 2); delays it by 20 updates (1 of 2) | 0.30 | 5.0 |" in files["README.md"]
    assert " ".join(files["summary.txt"].split()).endswith("NaN in fp16 in 2 of 2 runs. Cured by: fp32.")
    assert [line.count("\\[ramp\\]") for line in files["nan_incidence.md"].splitlines() if "| 2/2 (" in line] == [1]
    assert "AdamW: cures" in next(text for name, text in files.items() if name.startswith("ramp-"))
    assert "reproduced under stress" not in files["README.md"], "a ramp is no rung of the ladder"


def test_a_cure_that_ends_at_the_limit_says_so_unless_that_value_is_held_in_fp32(verdicts):
    near = {"curves": {"update": [1000], "attention_score": [60_000], "activation": [10]}}
    in_fp32 = run("fp32_scores", model__attention__fp32_from="products")
    found = verdicts(ramp(), run(precision="fp32"), run("adamw") | near, in_fp32 | near | {"overrides": {}})
    assert (found["AdamW"], found["scores in fp32"]) == ("cures with under 1 bit left", "cures")


def test_one_cure_with_room_does_not_speak_for_those_at_the_limit(verdicts):
    near = {"curves": {"update": [1000], "attention_score": [60_000]}}
    controls = [each for seed in range(3) for each in (ramp(seed=seed), run(precision="fp32", seed=seed))]
    found = verdicts(*controls, run("adamw") | near, run("adamw", seed=1), run("adamw", seed=2) | near)
    assert found["AdamW"] == "cures (1 of 3); cures with under 1 bit left (2 of 3)"
