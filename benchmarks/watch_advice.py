"""Whether the change that the watch prints, applied to a failing script's source, trains as well as its own fix."""

import json
import os
import re
import tempfile
from pathlib import Path

import field
from keeping import keep

from nanbench.remedies.kinds import EditSource
from nanbench.remedies.remedy import Remedy

SCRIPTS = Path(__file__).resolve().with_name("scripts")
SWITCH = 'os.environ.get("FIXED") == "1"'
# A final loss is as good as the fix's up to this factor, plus this margin.
FACTOR, MARGIN = 1.25, 0.01


def final_loss(source: str, folder: Path) -> float:
    folder.mkdir(parents=True)
    (script := folder / "train.py").write_text(source)
    found = re.search(r"final loss (\S+) weights finite True", field.run(script, folder, None).out)
    return float(found[1]) if found else float("nan")


def printed_change(script: Path, folder: Path) -> EditSource | None:
    stored = field.run(script, folder).stored
    first = stored["findings"][stored["verdict"]["findings"][0]]
    remedy = Remedy.from_dict(first["cures"][0]) if first["cures"] else None
    return remedy if isinstance(remedy, EditSource) else None


def row(name: str, truth: dict, folder: Path) -> list[str]:
    source = (SCRIPTS / f"{name}.py").read_text()
    edit = printed_change(SCRIPTS / f"{name}.py", folder / "watched")
    if edit is None:
        return [name, "advice in words only", "", "", "no"]
    own = final_loss(edit.applied_to(source), folder / "edited")
    fixed = final_loss(source.replace(*truth.get("patch", (SWITCH, "True"))), folder / "fixed")
    is_as_good = own <= FACTOR * abs(fixed) + MARGIN
    return [
        name,
        str(edit).removeprefix("run ").replace(f" of {name}.py", ""),
        f"{own:.3g}",
        f"{fixed:.3g}",
        "yes" if is_as_good else "no",
    ]


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the scripts
    index = json.loads((SCRIPTS / "index.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row(name, truth, Path(scratch, name)) for name, truth in index.items() if truth["precision_is_cause"]]
    with_edit = [each for each in rows if each[2]]
    good = sum(each[-1] == "yes" for each in rows)
    keep(
        "watch-advice",
        [["script", "printed change", "final loss", "with the script's own fix", "as good"], *rows],
        f"The change trains as well in {good} of the {len(rows)} scripts that precision alone breaks. "
        f"The watch prints one for {len(with_edit)}. One seed, on synthetic data. "
        f"A loss is as good if it is at most {FACTOR} times the fix's, plus {MARGIN}.",
    )


if __name__ == "__main__":
    main()
