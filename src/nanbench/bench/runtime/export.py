"""A folder that trains where there is only Python, torch, torchaudio and NumPy."""

import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from nanbench.bench.config.own_remedies import remedy_folders
from nanbench.bench.config.recipes import recipe_folders
from nanbench.bench.corpora.clip import SPLITS
from nanbench.bench.corpora.flat import write_flat
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.home import PACKAGE
from nanbench.bench.runtime.machine import COMMIT_FILE, commit
from nanbench.files import write_json, write_text

_CARRIED = ("filelock", "kaldialign", "pydantic", "pyyaml", "rich", "sentencepiece", "soundfile")
_ASSUMED = ("numpy", "torch", "torchaudio")
_NO_CACHES = shutil.ignore_patterns("__pycache__")
_LAUNCHER = '''"""Run this folder as you would `nanbench`: python FOLDER train RECIPE --data FOLDER/data --out DIR"""

import os
import sys
import sysconfig

if sysconfig.get_config_var("SOABI") != {abi!r}:
    sys.exit("nanbench: this export has libraries built for {abi}. Export from a Python like this machine's.")
library = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib")
sys.path.insert(0, library)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [library, os.environ.get("PYTHONPATH")]))  # for --processes

from nanbench.cli import main

sys.exit(main())
'''


def export(corpus: Corpus, out: Path, *, video: bool) -> None:
    library = out / "lib"
    shutil.copytree(PACKAGE, library / "nanbench", ignore=_NO_CACHES, dirs_exist_ok=True)
    for folder in filter(Path.is_dir, [*recipe_folders(), *remedy_folders()]):
        shutil.copytree(folder, library / "nanbench/bundled" / folder.name, ignore=_NO_CACHES, dirs_exist_ok=True)
    write_text(library / "nanbench/bundled" / COMMIT_FILE, commit() or "")
    for distribution in _with_their_requirements(_CARRIED):
        for file in distribution.files or ():
            if ".." not in file.parts and file.suffix != ".pyc":
                (library / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(str(file.locate()), library / file)
    write_text(out / "__main__.py", _LAUNCHER.format(abi=sysconfig.get_config_var("SOABI")))

    video = video and corpus.summary["video"]
    (out / "data/summary.json").unlink(missing_ok=True)  # it comes last, so that half a corpus is never taken for one
    for name in SPLITS:
        write_flat(getattr(corpus, name), out / "data" / name, video=video)
    write_json(out / "data/summary.json", corpus.summary | {"flat": True, "video": video})
    print(f"{out}: ready for Python {sys.version_info.major}.{sys.version_info.minor} on {sysconfig.get_platform()}")


def _with_their_requirements(names: tuple[str, ...]) -> list[metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop().lower()
        if name not in (*found, *_ASSUMED):
            found[name] = metadata.distribution(name)
            needs = map(Requirement, found[name].requires or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return list(found.values())
