"""What a plan runs, in which order it decides, and what it says that this will cost."""

import json
import re
from pathlib import Path

import pytest
import torch
from made_up_records import BASE
from own_files import run, write_suite, write_toy

from nanbench.bench.home import HOME
from nanbench.bench.workflow.cost import estimate
from nanbench.bench.workflow.plan import Plan
from nanbench.errors import InputError

LADDER = """groups:
  - {corpus: synthetic, recipes: [avec_ao], precisions: [fp16], stress: [2, 4, 8], seeds: [100], set: {sweep: true}}
  - {corpus: synthetic, recipes: [avec_ao], precisions: [bf16], variants: [reported], stress: hard}
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan_of(text, **config):
    Path("s.yaml").write_text(text)
    return Plan({"suite": "s.yaml", **config})


def end(name, **fields):
    (path := Path("out/cells", name, "record.json")).parent.mkdir(parents=True)
    path.write_text(json.dumps(BASE | fields))


@pytest.mark.parametrize(
    ("fails_from", "fix_trains", "expected"),
    [
        (4, True, ["reported-fp16-x2", "reported-fp16-x4", "fixed-fp16-x4", "reported-bf16-x4"]),
        (2, False, ["reported-fp16-x2", "fixed-fp16-x2"]),
        (99, True, ["reported-fp16-x2", "reported-fp16-x4", "reported-fp16-x8"]),
    ],
)
def test_a_sweep_is_climbed_until_it_finds_the_hard_workload(fails_from, fix_trains, expected):
    plan = plan_of(LADDER)
    while awaited := plan.awaited("s"):
        for name in awaited:
            cell = plan.cells[name]
            is_nan = cell.stress >= fails_from and not (cell.variant == "fixed" and fix_trains)
            axes = {"variant": cell.variant, "precision": "fp16", "stress": cell.stress}
            end(name, **axes, **({"outcome": "diverged", "wer": None, "scores": []} if is_nan else {}))
    assert [Path(path).parent.name.partition("-seed")[0] for path in plan.decided("s", pytest.fail)] == expected


@pytest.mark.parametrize(
    ("outcome", "learned", "forks"), [("diverged", True, 4), ("diverged", False, 0), ("finished", True, 0)]
)
def test_a_ramps_controls_and_remedies_are_planned_only_once_it_has_learned_and_failed(outcome, learned, forks):
    plan = plan_of(
        "groups: [{corpus: synthetic, recipes: [avec_ao], variants: [reported], precisions: [fp16], stress: [9],\n"
        "          set: {ramp.window: 10}, forks: [{variants: [fixed]}]}]"
    )
    (name,) = plan.awaited("s")
    end(name, config={"ramp": {"window": 10}}, outcome=outcome, learned=learned)
    assert len(plan.decided("s", pytest.fail)) == forks


def test_cells_that_differ_only_in_fine_tuning_pretrain_once():
    plan = plan_of(
        "groups: [{corpus: synthetic, recipes: [speech2c], precisions: [fp16],\n"
        "          variants: [reported, lower_lr_asr, clip_asr, fp32_scores]}]"
    )
    first, *others = (job.arguments for job in plan.train.values())
    assert ["--pretrained" in arguments for arguments in (first, *others)] == [False, True, True, False]
    assert others[0][-1] == f"out/cells/{next(iter(plan.train))}"


def test_the_lip_recipes_join_the_day_where_lrs_is_given():
    def recipes():
        return {cell.recipe for cell in Plan({"suite": "gpu_day"}).cells.values()}

    without = recipes()
    Path("corpora/lrs").mkdir(parents=True)
    assert recipes() - without == {"avec_vo", "avec_av", "mirgan"}


def test_a_remedy_on_trial_trains_only_itself_and_is_reported_beside_the_published_runs():
    Path("remedies").mkdir()
    Path("remedies/mine.py").write_text("def after_update(weights): pass")
    plan = Plan({"suite": "main", "remedy": "mine"})
    cells, timed = plan.left_to_do([])
    assert {(cell.variant, cell.precision) for cell in cells.values()} == {("mine", "fp16")} and not timed
    assert len(cells) == 10 and any("fixed-fp16-x28" in path for path in plan.report["main"].inputs)


@pytest.mark.slow
def test_the_cost_follows_the_counted_arithmetic_and_a_job_that_cannot_end_is_refused(tmp_path):
    write_toy(tmp_path)
    write_suite(tmp_path, set={"updates": 10**9, "batches.seconds": 16_000}, resources={"gpus": 1, "hours": 48})
    cost = estimate(Plan({"suite": "s.yaml"}))
    # Reading the sound alone takes this long: 4 bytes a sample, in the forward and in the backward pass.
    reading = 10**9 * 2 * 4 * 16_000**2 / 1.2e12 / 3600
    hours = cost.hours(on_gpu=True)
    assert reading < hours < 3 * reading and not cost.hours(on_gpu=False)
    cost.require_within(int(hours / 48) + 1)
    with pytest.raises(InputError, match="could not end in time"):
        cost.require_within(int(hours / 48))
    printed = run(tmp_path, "--dry-run", "--workflow-profile", "slurm", "--config", "suite=s.yaml", fails=True)
    assert "GPU-hours" in printed and "11 × 48 hours" in printed


@pytest.mark.slow
def test_the_manuals_remedy_goes_from_an_empty_folder_to_its_row_in_a_table(tmp_path):
    page = (HOME / "docs/adding.md").read_text().partition("## A system")[0]
    for name, contents in re.findall(r"`([\w/]+\.\w+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(contents)
    run(tmp_path, *re.search(r"nanbench run --cores all (.*)", page)[1].split())
    assert "| shrinking the keys | training |" in Path("out/report/try/remedies.md").read_text()
    mine, plain = (
        torch.load(next(tmp_path.rglob(f"{name}-*/model.pt")))["weights"] for name in ("shrink_keys", "reported")
    )
    key = next(name for name in mine if name.endswith(".key.weight"))
    assert mine[key].norm() / plain[key].norm() == pytest.approx(0.99**20, abs=0.04)
