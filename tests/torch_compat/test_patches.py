"""Every patch and private name of torch's is in one folder, and is checked at start-up."""

import ast
from pathlib import Path

from watched_loops import script, without_a_patched_name

import nanbench

PACKAGE = Path(nanbench.__file__).parent
OF_PYTHON = {"_replace", "_fields", "_asdict", "_getframe", "_exit"}


def private_names(path):
    tree = ast.parse(path.read_text())
    own = {each.name for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
    own |= {each.attr for each in ast.walk(tree) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names = [*node.module.split("."), *(each.name for each in node.names)]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names = [node.attr]
        else:
            continue
        yield from (name for name in names if name[0] == "_" != name[-1] and name not in own | OF_PYTHON)


def test_no_other_folder_of_the_tool_uses_a_private_name():
    files = [path for path in PACKAGE.rglob("*.py") if not {"bench", "torch_compat"} & set(path.parts)]
    assert len(files) > 80 and {(path.name, name) for path in files for name in private_names(path)} == set()


def test_on_a_torch_that_lacks_a_name_the_watch_says_so_and_keeps_out(tmp_path):
    text = "nn.Linear(2, 2)(torch.ones(2)).log().sum().backward()\nprint(hasattr(nn.Module.__call__, '__wrapped__'))"
    run = script(tmp_path, text, prepare=without_a_patched_name)[1]
    assert (run.out, run.stored["watched"]) == ("False\n", False) and "clip_grad_norm_" in run.notes[0]
