"""What a plan runs, in which order it decides, and what it says that this will cost."""

import json
import re
from pathlib import Path

import pytest
import torch
from made_up_records import BASE, scored
from own_files import run, write_suite, write_toy

from nanbench.bench.home import HOME
from nanbench.bench.workflow.announcements import opening_words
from nanbench.bench.workflow.cost import estimate
from nanbench.bench.workflow.plan import Plan
from nanbench.errors import InputError

LADDER = """groups:
  - &sweep {corpus: synthetic, recipes: [avec_ao], variants: [reported], precisions: [fp32], stress: [1, 2, 4, 8, 16],
            seeds: [100], set: {sweep: true}}
  - {<<: *sweep, precisions: [fp16], stress: [2, 4, 8, 16]}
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
    ("fails_from", "expected"),
    [
        (8, "fp32-x1 fp32-x2 fp32-x4 fp32-x8 bf16-x4 fp16-x2 fp16-x8"),
        (2, "fp32-x1 fp32-x2"),
        (99, "fp32-x1 fp32-x2 fp32-x4 fp32-x8 fp32-x16 bf16-x16 fp16-x8"),
    ],
)
def test_a_sweep_is_climbed_in_fp32_until_it_finds_the_hard_workload(fails_from, expected):
    plan = plan_of(LADDER)
    while awaited := plan.needs.awaited("s"):
        for name in awaited:
            spec = plan.training.specs[name]
            assert spec.precision == "fp32", "half precision has no say"
            scores = scored(40 if spec.stress >= fails_from else 20, "validation")
            end(name, stress=spec.stress, config={"sweep": True}, scores=scores)
    names = [Path(path).parent.name.partition("-seed")[0] for path in plan.needs.decided("s", pytest.fail)]
    assert names == [f"reported-{name}" for name in expected.split()]


def test_a_sweep_in_half_precision_alone_is_refused():
    with pytest.raises(InputError, match="as reported in fp32"):
        plan_of(LADDER.replace("[fp32]", "[bf16]"))


def test_video_is_prepared_only_for_a_run_that_reads_it():
    def folders(*goals):
        jobs = Plan({"suite": "s.yaml"}, goals).training
        return {spec.recipe: jobs.data[name] for name, spec in jobs.specs.items()}

    Path("s.yaml").write_text("groups: [{corpus: grid, recipes: [avec_ao, avec_vo]}]")
    assert folders() == {"avec_ao": "grid", "avec_vo": "grid"}
    assert folders("avec_ao")["avec_ao"] == "grid+sound"
    Path("out/data/grid+sound").mkdir(parents=True)
    assert folders() == {"avec_ao": "grid+sound", "avec_vo": "grid"}, "a run stays with the data that it began with"


def test_a_suite_says_how_many_runs_it_only_quotes():
    quoting = Plan({"suite": "main"}, ["w2v2_finetune"])
    assert re.findall(r"\d+", opening_words(quoting)) == ["18", "0"]
    assert opening_words(Plan({"suite": "main", "published": "none"})) == ""


def test_cells_that_differ_only_in_fine_tuning_pretrain_once():
    plan = plan_of(
        "groups: [{corpus: synthetic, recipes: [speech2c], precisions: [fp16],\n"
        "          variants: [reported, lower_lr_asr, clip_asr, fp32_scores]}]"
    )
    first, *others = (job.arguments for job in plan.training.train.values())
    assert ["--pretrained" in arguments for arguments in (first, *others)] == [False, True, True, False]
    assert others[0][-1] == f"out/cells/{next(iter(plan.training.train))}"


def test_the_lip_recipes_join_the_day_where_lrs_is_given():
    def recipes():
        return {spec.recipe for spec in Plan({"suite": "gpu_day"}).training.specs.values()}

    without = recipes()
    Path("corpora/lrs").mkdir(parents=True)
    assert recipes() - without == {"avec_vo", "avec_av", "mirgan"}


def test_a_remedy_on_trial_trains_only_itself_and_is_reported_beside_the_published_runs():
    Path("remedies").mkdir()
    Path("remedies/mine.py").write_text("def after_update(weights): pass")
    plan = Plan({"suite": "main", "remedy": "mine"})
    specs, timed = plan.left_to_do()
    assert {(spec.variant, spec.precision) for spec in specs.values()} == {("mine", "fp16")} and not timed
    assert len(specs) == 3 and any("w2v2_conformer/fixed-fp16" in path for path in plan.needs.fixed["main"])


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
