"""nanbench away from its checkout: from a wheel, and as an export beside nothing but torch."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
OWN_RECIPE = (ROOT / "recipes/avec_ao/recipe.yaml").read_text()
OWN_SUITE = """groups:
  - {corpus: synthetic, recipes: [mine], variants: [fixed], precisions: [bf16],
     set: {updates: 2, batches.seconds: 4, decoding.utterances: 1}}
"""


def empty_environment(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin/python", next(folder.glob("lib/*/site-packages"))


def test_the_wheel_runs_a_users_own_recipe_and_suite_in_any_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    python, packages = empty_environment(tmp_path / "environment")
    install = ["pip", "install", "--offline", "--no-deps", "--python", python, *tmp_path.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "uv", *install], check=True)
    # The dependencies are borrowed. The link to the checkout is a .pth file among them, which is not followed.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work = tmp_path / "work"
    for name, text in (("mine/recipe.yaml", OWN_RECIPE), ("suites/own.yaml", OWN_SUITE)):
        (work / "recipes" / name).parent.mkdir(parents=True)
        (work / "recipes" / name).write_text(text)
    subprocess.run([python.with_name("nanbench"), "run", "--config", "suite=own"], cwd=work, check=True)
    assert json.loads(next(work.glob("out/cells/*/mine/*/record.json")).read_text())["commit"] is None
    assert "mine" in (work / "out/report/own/report.html").read_text()
    assert (packages / "nanbench/bundled/profiles/slurm/config.yaml").exists()


def link_with_requirements(name, packages, extra="", seen=None):
    seen = set() if seen is None else seen
    if (name, extra) not in seen:
        seen.add((name, extra))
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
        for need in map(Requirement, distribution.requires or ()):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                for wanted in need.extras or [""]:
                    link_with_requirements(need.name, packages, wanted, seen)


def test_an_export_gives_the_same_record_with_only_torch_torchaudio_and_numpy(cli, train, small_corpus, tmp_path):
    python, packages = empty_environment(tmp_path / "environment")
    for name in ("torch", "torchaudio", "numpy"):
        link_with_requirements(name, packages)
    cli("export", small_corpus, "--out", tmp_path / "export")
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def exported(recipe, overrides, *more):
        sets = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
        command = [python, "export", "train", recipe, "--data", "export/data", "--out", recipe, *sets, *more]
        done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
        return done.stderr if done.returncode else json.loads((tmp_path / recipe / "record.json").read_text())

    for recipe, precision in (("avec_av", "bf16"), ("voicebox", "fp16")):
        here = train(recipe, "--precision", precision, out=f"{recipe}-here")
        there = exported(recipe, here["overrides"], "--precision", precision)
        assert all(there[name] == here[name] for name in ("key", "data", "curves", "scores", "commit")), there
    light = {"updates": 1, "batches.seconds": 2, "decoding.utterances": 1}
    assert exported("mirgan", light)["scores"][0]["reading"] == "greedy"
    assert (
        exported("espnet_conformer", light)
        == 'nanbench: this needs the package "espnet2", which is not installed here.\n'
    )


def test_an_export_overwrites_nothing_and_a_short_copy_is_named(cli, small_corpus, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "could overwrite" in cli("export", small_corpus, "--out", tmp_path, fails=True)
    cli("export", small_corpus, "--out", tmp_path / "export", "--no-video")
    data = ["--data", tmp_path / "export/data", "--out", tmp_path / "run"]
    assert "has no video" in cli("train", "avec_vo", *data, fails=True)
    os.truncate(tmp_path / "export/data/test/sound.int16", 100)
    assert "sound.int16: missing or of the wrong size" in cli("train", "avec_ao", *data, fails=True)
