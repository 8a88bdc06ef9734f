"""State belongs to a model and its optimizer, and the watch keeps neither alive."""

import pytest
from watched_loops import found, script

FOLDS = """
for fold in range(2):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(200):
        x = torch.randn(16, 8)
        {loss}
        optimiser.zero_grad(); loss.backward(); optimiser.step()
"""


def test_the_next_fold_starts_afresh(tmp_path):
    assert script(tmp_path, FOLDS.format(loss="loss = (model(x) - x).square().mean()"))[1].findings == []


def test_a_second_models_nan_is_told_after_the_first_was_wrecked(tmp_path):
    loss = """y = model(x) * (step != 3 + fold)
        loss = y.abs().sqrt().mean() if fold else 0
        loss = loss + y.abs().log().mean() if not fold else loss"""
    assert found(script(tmp_path, FOLDS.format(loss=loss))[1], "step", "op") == [(4, "log"), (5, "sqrt")]


def test_two_models_that_take_turns_keep_their_own_counts(tmp_path):
    text = """
    models = [nn.Linear(4, 4) for _ in range(2)]
    optimisers = [torch.optim.SGD(each.parameters(), 0.01) for each in models]
    for step in range(12):
        for number, (model, optimiser) in enumerate(zip(models, optimisers)):
            optimiser.zero_grad()
            (model(torch.randn(3, 4)) * ((number, step) != (1, 7))).abs().sqrt().mean().backward()
            optimiser.step()
    """
    assert found(script(tmp_path, text)[1], "step") == [(8,)]


def test_a_loss_that_ends_its_function_is_told_though_the_model_is_gone_by_the_exit(tmp_path):
    text = """
    def main():
        model = nn.Linear(4, 4)
        for step in range(9):
            loss = (model(torch.randn(3, 4)) * (step != 5)).abs().log().mean()  # born
            if not loss.isfinite(): return
            loss.backward()
    main()
    """
    born, run = script(tmp_path, text)
    assert found(run, "location") == [(born,)]


@pytest.mark.parametrize("mend", [False, True])
def test_a_model_and_an_optimizer_that_the_script_drops_are_freed(tmp_path, mend):
    text = """
    import gc, weakref
    def train():
        model = nn.Sequential(nn.Linear(8, 8), nn.MultiheadAttention(8, 2), nn.BatchNorm1d(8))
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(4):
            x = model[0](torch.randn(3, 8))
            optimiser.zero_grad(); model[2](model[1](x, x, x)[0]).square().mean().backward(); optimiser.step()
        return [weakref.ref(each) for each in (optimiser, *model.modules(), *model.parameters())]
    held = train()
    gc.collect()
    print(sum(each() is not None for each in held))
    """
    assert script(tmp_path, text, mend=mend)[1].out == "0\n"


def test_a_failure_that_repeats_is_not_run_again(tmp_path):
    text = """
    class Counted(nn.Linear):
        def forward(self, x):
            open("calls", "a").write("x")
            return super().forward(x).log()
    model = Counted(4, 4)
    for step in range(12):
        model.zero_grad(); model(torch.randn(8, 4)).mean().backward()
        print(len(open("calls").read()))
    """
    counts = list(map(int, script(tmp_path, text)[1].out.split()))
    assert counts == list(range(counts[0], counts[0] + 12))
