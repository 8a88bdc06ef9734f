"""Where each upstream program is, and how to run it in the environment that they share."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


class Checkout(NamedTuple):
    repository: str
    commit: str


CHECKOUTS = {
    "AVEC": Checkout("burchim/AVEC", "1bf8ad079b90af383090f1584a20fe9467f98f47"),
    "voicebox-pytorch": Checkout("lucidrains/voicebox-pytorch", "c05a4d0c69920993b47069e22223677174d873e4"),
    # At fairseq's last commit the Conformer cannot be built.
    "fairseq": Checkout("facebookresearch/fairseq", "a6a63279422f846a3c2f6c45b9c96d6951cc4b82"),
    "SpeechT5": Checkout("microsoft/SpeechT5", "5d66cf5f37e97f4a1999ad519537decc16d852af"),
    "fairseq-speech2c": Checkout("facebookresearch/fairseq", "ca36b437e463c9f202efacd67ce80ae201361dc8"),
    # Its licence is non-commercial.
    "MIR-GAN": Checkout("YUCHEN005/MIR-GAN", "f814da253857ce6d027e735adf18365c7b846a62"),
    "MATLAB-tensor-core": Checkout(
        "north-numerical-computing/MATLAB-tensor-core", "b12b5a700957655375a1b0c1d0c26e76065da015"
    ),
}
# By recipe, the folders that its program imports from.
SOURCES = {
    "avec_ao": ("AVEC",),
    "w2v2_conformer": ("fairseq",),
    "speech2c": ("SpeechT5/Speech2C", "fairseq-speech2c"),
    "voicebox": ("voicebox-pytorch", "fairseq"),
    "mirgan": ("MIR-GAN/fairseq", "MIR-GAN"),
}


def outside(folder: Path) -> Path:
    if (folder := folder.resolve()).is_relative_to(ROOT):
        sys.exit(f"{folder}: is inside this project. Keep other people's code outside it.")
    return folder


def ensure_checkout(folder: Path, name: str) -> None:
    repository, commit = CHECKOUTS[name]
    git = ["git", "-C", str(folder / name)]
    if not (folder / name).exists():
        subprocess.run(["git", "clone", "-q", f"https://github.com/{repository}", folder / name], check=True)
        subprocess.run([*git, "checkout", "-q", commit], check=True)
    if subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip() != commit:
        sys.exit(f"{folder / name}: is not at commit {commit}.")
    if subprocess.run([*git, "diff", "--quiet", "HEAD", "--", "*.py", "*.yaml"]).returncode:
        sys.exit(f"{folder / name}: has been edited. These programs are run as they were published.")


def ensure_batching(checkout: Path, python: Path) -> None:
    """The one compiled file that fairseq needs in order to train."""
    if not any(checkout.glob("fairseq/data/data_utils_fast*.so")):
        headers = next(python.parents[1].glob("lib/*/site-packages/numpy/core/include"))
        flags = dict.fromkeys(("CFLAGS", "CXXFLAGS"), f"-O0 -w -I{headers}")
        command = [python.with_name("cythonize"), "-q", "-i", "--cplus", "fairseq/data/data_utils_fast.pyx"]
        subprocess.run(command, cwd=checkout, env=os.environ | flags, check=True)


def ensure_python(folder: Path, python: str) -> Path:
    """An environment with the programs' libraries. The programs themselves are imported from their folders."""
    environment, wanted = folder / "env", REQUIREMENTS.read_text()
    installed = environment / "requirements.txt"
    if not (installed.exists() and installed.read_text() == wanted):
        subprocess.run(["uv", "venv", "-q", "--allow-existing", "--python", python, environment], check=True)
        # Later installers refuse the metadata of the omegaconf that fairseq needs.
        subprocess.run(["uv", "pip", "install", "-q", "--python", environment, "pip==24.0"], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", "--no-deps", "-r", REQUIREMENTS], check=True)
        installed.write_text(wanted)
    return environment / "bin/python"


def variables(folder: Path, recipe: str) -> dict[str, str]:
    paths = [*(folder / source for source in SOURCES[recipe]), ROOT / "src", ROOT / "benchmarks"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}


def add_arguments(parser: argparse.ArgumentParser, recipes: list[str]) -> None:
    parser.add_argument("folder", type=Path, help="of the checkouts, outside this project; those missing are cloned")
    parser.add_argument("--recipes", nargs="+", choices=recipes, default=recipes)
    parser.add_argument("--python", default="3.10", help="a Python 3.10, for the programs' environment")


def prepared(options: argparse.Namespace) -> tuple[Path, Path]:
    """The folder of the checkouts, and the Python that runs them."""
    folder = outside(options.folder)
    for name in {source.partition("/")[0] for recipe in options.recipes for source in SOURCES[recipe]}:
        ensure_checkout(folder, name)
    return folder, ensure_python(folder, options.python)
