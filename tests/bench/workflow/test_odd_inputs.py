"""Other people's files, odd names, and deep nesting."""

import csv
import json
import subprocess
import sys

import pytest
import torch
import yaml

from nanbench.bench.config.recipes import recipe_files
from nanbench.bench.config.settings import read_yaml
from nanbench.errors import InputError

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    "text",
    ["a: " + "[" * 5000 + "]" * 5000, "a: &a {b: *a}", "a: &a {<<: *a}", BOMB, "? " + "a." * 2000 + "\n: 1"],
    ids=range(5),
)
def test_yaml_past_the_limits_is_refused(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=r"s\.yaml: .* the limit of"):
        read_yaml(tmp_path / "s.yaml")


@pytest.mark.parametrize("depth", [40, 100_000])
def test_json_and_settings_past_the_limit_are_refused(cli, tmp_path, depth):
    deep, out = "[" * depth + "]" * depth, tmp_path / "out"
    (path := tmp_path / "deep.json").write_text(f'{{"audio": "a", "text": {deep}}}')
    for command in (
        ["report", path],
        ["prepare", "manifest", path],
        ["train", "avec_ao", "--data", out, "--set", f"a={deep}"],
    ):
        assert "limit of 32 levels" in cli(*command, "--out", out, fails=True)


def test_a_stored_file_cannot_name_code_to_run(cli, train, small_corpus, tmp_path):
    record, theirs = train("avec_ao", updates=1), tmp_path / "run"
    (code := theirs / "notes.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (theirs / "record.json").write_text(json.dumps(record | {"config": record["config"] | {"system": str(code)}}))
    torch.save(torch.load(theirs / "model.pt") | {"system": str(code)}, theirs / "model.pt")
    for command in (["reproduce", theirs], ["targets", "voicebox", "--teacher", theirs]):
        assert "is not run" in cli(*command, "--data", small_corpus, "--out", tmp_path / "mine", fails=True)
    assert not (tmp_path / "ran").exists()


def test_two_runs_of_one_cell_that_differ_are_both_reported(train, tmp_path, capsys):
    from nanbench.cli import main

    record = train("avec_ao", updates=1)
    for name, change in {"copy": {}, "edited": {"outcome": "diverged", "scores": []}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(record | change))
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report")]) == 0
    assert "edited.json (diverged)" in capsys.readouterr().err
    with (tmp_path / "report/main.csv").open() as table:
        lines = [line for line in csv.DictReader(table) if line["variant"] == "reported"]
    assert sorted((line["repeat"], line["outcome"]) for line in lines) == [("1", "nan"), ("2", "collapsed")]


@pytest.mark.slow
def test_odd_variant_and_folder_names_reach_their_jobs(tmp_path):
    recipe = read_yaml(recipe_files()["avec_ao"])
    names = ["-dropout", "lr{0.1}", "with<eos>", "../up", "long" * 70]
    (tmp_path / "recipes/mine").mkdir(parents=True)
    (tmp_path / "recipes/mine/recipe.yaml").write_text(
        yaml.dump(recipe | {"variants": {name: {"about": "x"} for name in names}})
    )
    (tmp_path / "s.yaml").write_text(
        "groups: [{corpus: synthetic, recipes: [mine], variants: all, precisions: [fp32]}]"
    )
    command = [sys.executable, "-m", "nanbench", "run", "-n", "--config", "suite=s.yaml", "out=2024_01_10"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("--out 2024_01_10/cells/synthetic/mine/") == len(names), (
        done.stderr
    )
    assert all(flag in done.stdout for flag in ("--variant=-dropout", "--variant 'lr{0.1}'", "--variant 'with<eos>'"))
