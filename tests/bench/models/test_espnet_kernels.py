import pytest
import torch
from small_runs import batch_of, model_of, summed_loss

from nanbench.bench.training.peaks import largest_values

NO_DROPOUT = {
    "encoder_conf": {"dropout_rate": 0, "positional_dropout_rate": 0},
    "decoder_conf": {"dropout_rate": 0, "positional_dropout_rate": 0},
}


@pytest.mark.parametrize("input_layer", ["conv2d", "conv2d2", "conv2d6", "conv2d8"])
@pytest.mark.slow
def test_the_faster_kernels_give_espnets_own_loss_gradients_and_peaks(input_layer):
    from nanbench.bench.config.run_spec import RunSpec
    from nanbench.bench.config.settings import overridden

    config = RunSpec.of("espnet_conformer").config.model["config"]
    config = overridden(config, NO_DROPOUT | {"encoder_conf.input_layer": input_layer})
    batch, found = batch_of(24_000, 17_000, dtype=torch.float64), []
    for faster in (False, True):
        model = model_of("espnet_conformer", model__config=config, model__faster_kernels=faster).double()
        with largest_values(model.espnet.encoder.embed.modules()) as peaks:
            loss = summed_loss(model, batch)
        loss.backward()
        found.append((loss, {name: weight.grad for name, weight in model.named_parameters()}, peaks))
        assert any(type(part).__name__ == "_Depthwise" for part in model.modules()) == faster
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-8)
