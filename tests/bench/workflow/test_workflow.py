import io
import re
import zipfile
from pathlib import Path

import pytest
from loopback import serving
from own_files import run
from small_runs import FROM_SCRATCH

from nanbench.bench.config.suites import find_suite, suite_files
from nanbench.bench.home import HOME
from nanbench.bench.workflow.plan import Plan
from nanbench.errors import InputError
from nanbench.files import write_json

GROUP = "{corpus: %s, recipes: [%s], precisions: [fp16], set: {updates: 4, batches.seconds: 6, decoding.utterances: 2}}"


@pytest.mark.slow
def test_a_suite_runs_to_its_tables_and_a_second_run_does_nothing(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"groups: [{GROUP % ('synthetic', 'avec_ao, avec_vo')}]")
    arguments = ["avec_ao", "--config", "suite=mine.yaml", "out=it's $HERE"]
    printed = run(tmp_path, *arguments)
    assert re.search(r"avec_ao .* reported .* NaN 1/1", printed) and "report.html" in printed.strip().splitlines()[-1]
    assert len(printed.splitlines()) < 50 and "rule train" not in printed, "Snakemake's own output is in its log"
    report = tmp_path / "it's $HERE/report/mine-avec_ao"
    assert "synthetic" in (report / "wer.tex").read_text() and "add_" in (report / "causes.csv").read_text()
    assert "avec_vo" not in (report / "nan_incidence.csv").read_text()
    assert "Nothing to be done" in run(tmp_path, *arguments)
    assert 'Did you mean "voicebox"' in run(tmp_path, "voicbox", fails=True)


@pytest.mark.slow
def test_the_workflow_downloads_from_a_mirror_and_prepares(tmp_path, real_corpora):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path in (real_corpora / "grid-originals").iterdir():
            archive.write(path, f"s2/{path.name}")
    (tmp_path / "mine.yaml").write_text(
        f"corpora: {{g: {{kind: grid, download: [s2]}}}}\ngroups: [{GROUP % ('g', 'avec_ao')}]"
    )
    with serving(data.getvalue(), ["cuts off"]) as (address, _):
        assert "10 utterances" in run(
            tmp_path, "out/data/g/summary.json", "--config", "suite=mine.yaml", f"mirror={address}"
        )


@pytest.mark.slow
def test_the_paper_suites_dry_run_lists_every_job_from_download_to_table(tmp_path):
    from nanbench.bench.workflow import cost

    # Counting these models takes minutes, and another test covers that.
    for spec in Plan({"suite": "paper"}).training.specs.values():
        path = tmp_path / cost._count_path(cost._request(spec, on_gpu=True))
        write_json(path, {"batches": [[1e12, 0, 0]], "peak_bytes": 1, "parameters": 1})
    printed = run(tmp_path, "--dry-run", "--config", "suite=paper")
    for job in (
        "download librispeech train-other-500",
        "prepare librispeech",
        "prepare lrs",
        "targets avec_ao",
        "report",
    ):
        assert f"nanbench {job} " in printed
    assert all(f"nanbench train {recipe} " in printed for recipe in FROM_SCRATCH)
    assert "BBC" in printed and "GPU-hours" in printed


@pytest.mark.parametrize("name", suite_files())
def test_every_suite_resolves(name):
    assert Plan({"suite": name, "published": "none"}).training.train


def test_the_default_suite_has_every_recipe_with_and_without_its_fix_and_downloads_nothing():
    parents = find_suite("quick")[1].specs("")
    everyone = (spec for group, parent in parents for spec in (parent, *group.forks_of(parent, "")))
    specs = {(spec.recipe, spec.variant, spec.precision) for spec in everyone}
    assert len(specs) == 6 * len(FROM_SCRATCH) and not Plan({}).corpora.download


@pytest.mark.parametrize(
    ("config", "suite", "message"),
    [
        ({"suite": "quik"}, "", 'unknown suite "quik". Did you mean "quick"'),
        ({"corpus": "x"}, "", 'unknown key "corpus". Did you mean "corpora"'),
        ({"suite": "grid", "corpora": "absent"}, "", "Looked for the grid corpus in .*absent/grid.*download=true"),
        ({}, "groups: [{corpus: synthetic, recipes: [avec_oa]}]", 's.yaml: unknown recipe "avec_oa"'),
        ({}, "groups: [{corpus: gird, recipes: [avec_ao]}]", 'Did you mean "grid"'),
        ({}, "groups: [{corpus: grid, recipes: [avec_ao], seed: [1]}]", 'Did you mean "groups.0.seeds"'),
        ({}, "groups: [{corpus: grid, recipes: [avec_ao], set: {update: 1}}]", 's.yaml: .*Did you mean "updates"'),
        ({}, "size: tiny\nsize: paper", 'line 2: .*"size" appears twice'),
    ],
)
def test_a_wrong_name_is_refused_while_planning(tmp_path, monkeypatch, config, suite, message):
    monkeypatch.chdir(tmp_path)
    Path("s.yaml").write_text(suite)
    with pytest.raises(InputError, match=message):
        Plan(config or {"suite": "s.yaml"})


def test_a_suite_saved_with_a_bom_crlf_and_tabs_is_the_same_suite(tmp_path):
    clean = "groups:\n  - corpus: synthetic\n    recipes: [avec_ao]\n"
    (tmp_path / "a.yaml").write_text(clean)
    (tmp_path / "b.yaml").write_text("\ufeff" + clean.replace("  ", "\t").replace("\n", "\r\n\r\n"), newline="")
    assert find_suite(str(tmp_path / "a.yaml"))[1] == find_suite(str(tmp_path / "b.yaml"))[1]


def test_a_published_record_counts_as_done_unless_it_is_turned_down():
    def names(**config):
        plan = Plan({"suite": "main", **config})
        return set(plan.training.train), set(plan.needs.fixed["main"])

    (left, reported), (everything, fresh) = names(), names(published="none")
    spec = next(name for name in everything if name.startswith("grid/avec_ao/reported-fp16-x1-seed0"))
    assert spec not in left and any(path.endswith(f"/{spec}.json") for path in reported)
    assert all(path.startswith("out/") for path in fresh)
    with pytest.raises(InputError, match='unknown hardware "amd-epic'):
        names(published="amd-epic")


def test_a_group_may_have_a_size_of_its_own(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "size: paper\ngroups:\n"
        "  - &one {corpus: synthetic, recipes: [w2v2_conformer], variants: [fixed], precisions: [fp16]}\n"
        "  - {<<: *one, size: tiny_log_mel}\n"
    )
    jobs = Plan({"suite": tmp_path / "s.yaml"}).training.train.values()
    assert [job.arguments[job.arguments.index("--size") + 1] for job in jobs] == ["paper", "tiny_log_mel"]


def test_a_groups_resources_refine_the_suites_and_each_gpu_gets_a_process(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "resources: {memory_gb: 32, hours: 1}\ngroups:\n"
        "  - {corpus: synthetic, recipes: [avec_ao], variants: [fixed], precisions: [fp16],\n"
        "     resources: {gpus: 4, hours: 0.5}}\n"
        "  - {corpus: synthetic, recipes: [avec_vo], variants: [fixed], precisions: [fp16], alone: true}\n"
    )
    wide, timed = Plan({"suite": tmp_path / "s.yaml"}).training.train.values()
    assert (wide.memory_mb, wide.minutes, wide.machine_share, wide.arguments[-2:]) == (
        32000,
        30,
        1,
        ["--processes", "4"],
    )
    assert (timed.minutes, timed.processes) == (60, 1)
    assert f"machine_share={timed.machine_share}]" in (HOME / "profiles/default/config.yaml").read_text()


@pytest.mark.slow
def test_a_job_whose_input_is_refused_is_not_retried(tmp_path):
    (tmp_path / "s.yaml").write_text(
        f"corpora: {{c: {{kind: kaldi, source: {tmp_path}}}}}\ngroups: [{GROUP % ('c', 'avec_ao')}]"
    )
    printed = run(tmp_path, "--retries", "3", "--config", "suite=s.yaml", fails=True)
    assert "not tried again" in printed and "Trying to restart" not in printed
