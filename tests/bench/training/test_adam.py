import pytest
import torch

from nanbench.bench.config.schema import Optimiser
from nanbench.bench.training.adam import Adam


@pytest.mark.parametrize(("kind", "stock"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_it_takes_torchs_steps_bit_for_bit_and_goes_on_from_torchs_saved_state(kind, stock):
    settings = Optimiser(kind=kind, learning_rate=1, betas=(0.8, 0.9), epsilon=1e-3, weight_decay=0.1)
    theirs = [torch.randn(5, 3), torch.randn(7)]
    ours = [weight.clone() for weight in theirs]
    oracle, adam = stock(theirs, 0.02, (0.8, 0.9), 1e-3, 0.1, fused=True), Adam(ours, settings)
    for update in range(6):
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            pair[0].grad = pair[1].grad = None if (update, number) in ((0, 1), (4, 0)) else torch.randn_like(pair[0])
        if update == 3:  # as in a checkpoint that was written by torch's own class
            adam = Adam(ours, settings)
            adam.load_state_dict(oracle.state_dict())
        oracle.step()
        adam.step(0.02)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
