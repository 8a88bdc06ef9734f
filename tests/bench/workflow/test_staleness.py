"""Finished work is neither thrown away nor passed off as current."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from media_files import write_sound
from own_files import MODEL, WORKFLOW, passes, run, write_suite, write_toy

from nanbench.bench.config.own_code import files_digest
from nanbench.bench.locks import writing_to
from nanbench.bench.workflow.plan import Plan
from nanbench.bench.workflow.staleness import find_stale, settle
from nanbench.errors import InputError


def plan(**config):
    return Plan({"suite": "s.yaml", **config})


@pytest.fixture
def finish(cli, tmp_path, monkeypatch):
    """Runs the suite's jobs as the workflow would, without its cost."""
    monkeypatch.chdir(tmp_path)
    write_toy(tmp_path)
    write_suite(tmp_path)

    def jobs():
        cli("prepare", *plan().corpora.prepare["talks"].arguments, "--out", "out/data/talks", "--jobs", 1)
        ((name, job),) = plan().training.train.items()
        cli("train", *job.arguments, "--out", f"out/cells/{name}")
        return tmp_path / "out/cells" / name / "record.json"

    return jobs


def change(folder, what):
    table = folder / "m.csv"
    if what == "model":
        write_toy(folder, MODEL.replace("tanh", "relu"))
    elif what == "sound":
        (folder / "a.wav").write_bytes((folder / "a.wav").read_bytes()[:-2] + b"\1\1")
    else:
        table.write_text(
            table.read_text() + "new,a.wav,two\n" if what == "row" else table.read_text().replace("one", "on")
        )


@pytest.mark.parametrize("what", ["row", "text", "sound", "model"])
@pytest.mark.slow
def test_a_change_stops_the_workflow_until_the_user_chooses(finish, tmp_path, what):
    record = finish()
    before = record.read_text()
    change(tmp_path, what)
    with pytest.raises(InputError, match="STALE"):
        settle(plan())
    settle(plan(stale="redo"), is_dry_run=True)
    assert record.read_text() == before
    settle(plan(stale="redo"))
    assert [path.read_text() for path in tmp_path.glob("out/stale/**/record.json")] == [before]
    assert finish().read_text() != before and not find_stale(plan()).causes


@pytest.mark.parametrize("what", ["row", "model"])
def test_the_user_may_say_that_a_change_makes_no_difference(finish, tmp_path, what):
    record = finish()
    change(tmp_path, what)
    settle(plan(stale="keep"))
    assert record.exists() and not find_stale(plan()).causes


def test_files_that_were_only_touched_or_written_again_are_no_change(finish, tmp_path):
    finish()
    write_toy(tmp_path, "# a comment\n" + MODEL)
    os.utime(write_sound(tmp_path / "a.wav"), (0, time.time() + 99))
    header, *rows = (tmp_path / "m.csv").read_text().splitlines()
    (tmp_path / "m.csv").write_text("\r\n".join([header, *reversed(rows)]))
    assert not find_stale(plan()).causes


@pytest.mark.slow
def test_a_corpus_that_was_prepared_again_by_hand_makes_its_runs_stale(finish, cli, tmp_path):
    finish()
    change(tmp_path, "row")
    cli("prepare", "manifest", "m.csv", "--name", "talks", "--out", "out/data/talks", "--jobs", 1)
    assert len(find_stale(plan()).runs) == 1


def test_a_corpus_from_before_the_digests_is_judged_by_its_dates(finish, tmp_path):
    finish()
    summary = tmp_path / "out/data/talks/summary.json"
    stored = json.loads(summary.read_text())
    summary.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"source", "content"}}))
    assert not find_stale(plan()).causes
    os.utime(tmp_path / "a.wav", ns=(0, summary.stat().st_mtime_ns + 1))
    assert find_stale(plan()).corpora


@pytest.mark.slow
def test_a_job_that_outlives_snakemake_is_kept_and_an_edit_then_stops_the_workflow(tmp_path):
    write_toy(tmp_path)
    write_suite(tmp_path)
    arguments, deadline = ["--config", "suite=s.yaml"], time.monotonic() + 200
    with subprocess.Popen([*WORKFLOW, *arguments], cwd=tmp_path) as process:
        while not list(tmp_path.glob("out/cells/**/.lock")) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    while not list(tmp_path.glob("out/cells/**/record.json")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    run(tmp_path, *arguments)
    assert passes(tmp_path) == 6 and (tmp_path / "out/report/s/wer.csv").exists()
    change(tmp_path, "model")
    assert "stale=redo" in run(tmp_path, *arguments, fails=True)


@pytest.mark.slow
def test_a_shared_job_that_runs_again_hides_neither_a_new_run_nor_a_new_report(tmp_path):
    def reported_seeds(seeds, manifest):
        write_suite(tmp_path, seeds=seeds)
        # Snakemake prepares again for the new name, although the corpus is the same.
        (tmp_path / "m.csv").rename(tmp_path / manifest)
        (tmp_path / "s.yaml").write_text((tmp_path / "s.yaml").read_text().replace("m.csv", manifest))
        run(tmp_path, "--config", "suite=s.yaml")
        return [int(line["seed"]) for line in csv.DictReader((tmp_path / "out/report/s/main.csv").open())]

    write_toy(tmp_path)
    assert reported_seeds([0], "a.csv") == [0]
    assert reported_seeds([0, 1], "b.csv") == [0, 1]
    assert reported_seeds([1], "c.csv") == [1] and passes(tmp_path) == 12
    shutil.rmtree(tmp_path / "out/data")
    assert reported_seeds([0], "c.csv") == [0] and not (tmp_path / "out/data").exists()


@pytest.mark.parametrize("choice", ["redo", "keep"])
def test_a_folder_in_which_a_job_still_runs_is_left_alone(finish, tmp_path, choice):
    record = finish()
    before = record.read_text()
    change(tmp_path, "model")
    with writing_to(record.parent), pytest.raises(InputError, match="still running"):
        settle(plan(stale=choice))
    assert record.read_text() == before and find_stale(plan()).runs


def test_kept_seeds_and_new_ones_share_a_row(finish, cli, tmp_path):
    finish()
    change(tmp_path, "model")
    settle(plan(stale="keep"))
    write_suite(tmp_path, seeds=[1])
    finish()
    cli("report", "out/cells", "--out", "report")
    assert [line["runs"] for line in csv.DictReader((tmp_path / "report/nan_incidence.csv").open())] == ["2"]


@pytest.mark.parametrize(
    "lines",
    [
        "sys.path.insert(0, 'lib')\nimport {name}",
        "sys.path.append('lib')\nfrom {name} import gain\nsys.path.pop()",
        "sys.path.append('lib')\ndef later():\n    import {name}",
    ],
)
@pytest.mark.slow
def test_an_edit_to_a_library_on_sys_path_is_a_change(finish, tmp_path, monkeypatch, lines):
    monkeypatch.setattr(sys, "path", list(sys.path))
    library = tmp_path / f"lib/layers_{len(lines)}.py"
    library.parent.mkdir()
    library.write_text("gain = 1")
    monkeypatch.delitem(sys.path_importer_cache, "lib", raising=False)
    write_toy(tmp_path, f"import sys\n{lines.format(name=library.stem)}\n{MODEL}")
    finish()
    assert not find_stale(plan()).runs
    library.write_text("gain = 2")
    assert find_stale(plan()).runs


def test_another_copy_of_nanbench_on_the_path_is_not_the_users_code(tmp_path, monkeypatch):
    model = tmp_path / "own/model.py"
    model.parent.mkdir()
    model.write_text("from nanbench.errors import InputError")
    alone = files_digest([model])
    copy = tmp_path / "checkout/nanbench/errors.py"
    copy.parent.mkdir(parents=True)
    copy.write_text("class InputError(Exception): ...")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "checkout")])
    assert files_digest([model]) == alone
