import pytest
import torch
from own_files import write_toy
from small_runs import model_of

from nanbench.bench.config.run_spec import RunSpec
from nanbench.bench.models.building import load_model
from nanbench.errors import InputError


@pytest.fixture
def remedy(tmp_path, monkeypatch):
    write_toy(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "remedies").mkdir()
    return lambda text, name="mine": (tmp_path / f"remedies/{name}.py").write_text(text)


def weights(tmp_path):
    return torch.load(tmp_path / "run/model.pt")["weights"]


def test_it_acts_after_each_update(remedy, train, tmp_path):
    remedy("def after_update(weights):\n    weights['head.bias'].fill_(3)")
    assert train("toy", "--variant", "mine")["config"]["remedy"] == "mine"
    assert weights(tmp_path)["head.bias"].eq(3).all()


def test_it_adds_to_the_loss(remedy, train):
    remedy("def added_loss(model):\n    return 100 + 0 * model.head.bias.sum()")
    plain, added = (train("toy", "--variant", name, out=name)["final_loss"] for name in ("reported", "mine"))
    assert added == pytest.approx(plain + 100, abs=1e-3)


def test_a_layer_that_it_adds_stays_in_fp32_and_is_trained_and_kept(remedy, train, tmp_path):
    remedy(
        "from torch import nn\ndef change_model(model):\n    model.head = nn.Sequential(nn.LayerNorm(8), model.head)"
    )
    train("toy", "--variant", "mine", "--precision", "bf16", "--set", "half=whole-model")
    gain = weights(tmp_path)["head.0.weight"]
    assert gain.dtype == torch.float32 and gain.ne(1).any()
    assert torch.equal(load_model(tmp_path / "run/model.pt").head[0].weight, gain.float())


WIDE_STATE = {
    "in a wrapper": """
class Wide(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.large = inner, nn.Buffer(torch.full((1,), 1e6))
    def forward(self, x):
        return self.inner(x) * self.large / 1e6
def change_model(model):
    model.filters = Wide(model.filters)
""",
    "on a layer of the model's": """
def change_model(model):
    model.filters.large = nn.Parameter(torch.full((1,), 1e6))
    model.filters.register_forward_hook(lambda layer, _, output: output * layer.large / 1e6)
""",
}


@pytest.mark.parametrize("place", WIDE_STATE)
def test_a_value_of_its_own_may_pass_the_limit_of_a_half_model(remedy, train, tmp_path, place):
    remedy("import torch\nfrom torch import nn" + WIDE_STATE[place])
    record = train(
        "toy", "--variant", "mine", "--precision", "fp16", "--set", "half=whole-model", "--set", "scaler.initial=1"
    )
    assert record["outcome"] != "diverged" and weights(tmp_path)["filters.large"].item() == pytest.approx(1e6)


def test_a_nan_in_its_added_loss_is_traced_to_its_line(remedy, train):
    remedy("def added_loss(model):\n    return model.head.weight.log().mean()")
    cause = train("toy", "--variant", "mine", updates=60)["diagnosis"]
    assert (cause["op"], cause["fails_in_fp32"]) == ("log", True) and cause["location"].endswith("mine.py:2")


@pytest.mark.slow
def test_the_line_that_watch_prints_is_a_remedy(remedy, train):
    from nanbench.remedies.kinds import InFp32

    known = dict(model_of("avec_ao").named_modules())
    scores = tuple(name for name in known if name.endswith("attention"))
    remedy(f"import nanbench\ndef change_model(model):\n    {InFp32(scores).line}")
    options = ("--precision", "fp16", "--set", "scaler.initial=4")
    runs = [train("avec_ao", "--variant", name, *options, out=name, updates=8) for name in ("reported", "mine")]
    assert [run["outcome"] == "diverged" for run in runs] == [True, False]


def test_it_changes_no_other_key(remedy):
    before = RunSpec.of("avec_ao").key
    remedy("def after_update(weights): pass")
    assert RunSpec.of("avec_ao").key == before != RunSpec.of("avec_ao", "mine").key


@pytest.mark.parametrize(
    "text",
    [
        "def helper(): pass",
        "def added_loss(model): pass\ndef after_updates(weights): pass",
        "def change_model(:",
        "from nanbench.remedies.kinds import UsePrecision\nchange_model = UsePrecision('bf16').apply",
    ],
)
def test_one_that_would_do_nothing_is_refused(remedy, cli, small_corpus, text):
    remedy(text)
    assert "mine.py" in cli("train", "toy", "--variant", "mine", "--data", small_corpus, "--out", "run", fails=True)


def test_one_with_the_name_of_a_variant_is_refused(remedy):
    remedy("def after_update(weights): pass", "fixed")
    with pytest.raises(InputError, match=r"fixed\.py"):
        RunSpec.of("toy", "fixed")
