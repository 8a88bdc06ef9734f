"""ESPnet's own recogniser, built from an ESPnet2 ASR training config."""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from nanbench.bench.config.espnet_configs import ESPNET_PARTS, initial_weights
from nanbench.bench.config.systems import EspnetSettings
from nanbench.bench.models.espnet_kernels import use_faster_kernels
from nanbench.bench.models.features import Standardiser
from nanbench.bench.models.hybrid import HybridSystem
from nanbench.bench.models.system import Batch, Loss, Step, Task
from nanbench.errors import InputError


class _GlobalNormaliser(Standardiser):
    """This is ESPnet's global_mvn, with statistics from the prepared corpus in place of its recipe's file."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}std" in state:  # as ESPnet's own checkpoints name it
            state[f"{prefix}spread"] = state.pop(f"{prefix}std")
        super()._load_from_state_dict(state, prefix, *args)

    def __call__(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        padding = torch.arange(features.shape[1], device=features.device) >= lengths[:, None]
        return super().__call__(features).masked_fill(padding[..., None], 0), lengths


def _build(config: dict[str, Any], vocabulary: int) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints which optional packages it lacks
        from espnet2.tasks.asr import ASRTask

    arguments = ASRTask.get_parser().parse_args([])
    vars(arguments).update({key: value for key, value in config.items() if value is not None or key in ESPNET_PARTS})
    for key in ("init", *ESPNET_PARTS):  # ESPnet's parser reads these words as null
        if str(getattr(arguments, key, "")).lower() in ("none", "null", "nil"):
            setattr(arguments, key, None)
    arguments.token_list = ["<blank>", *map(str, range(1, vocabulary)), "<sos/eos>"]
    is_global = arguments.normalize == "global_mvn"
    if is_global:
        arguments.normalize = None
    try:
        model = ASRTask.build_model(arguments)
    except Exception as error:  # ESPnet checks a config only by building it
        raise InputError(f'ESPnet cannot build the model in "model.config": {type(error).__name__}: {error}') from None
    if is_global:
        model.normalize = _GlobalNormaliser(model.frontend.output_size())
    for prefix in config.get("freeze_param") or ():
        frozen = [weight for name, weight in model.named_parameters() if f"{name}.".startswith(f"{prefix}.")]
        if not frozen:
            print(f'nanbench: freeze_param "{prefix}" in "model.config" names no parameter.', file=sys.stderr)
        for weight in frozen:
            weight.requires_grad_(False)
    return model


def _features_as_weights(layers: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ESPnet's front end gives fp32 features, also to a model whose weights are half."""
    features, *rest = inputs
    return (features.to(next(layers.parameters()).dtype), *rest)


class Model(HybridSystem):
    """This gives ESPnet's model the interface of a system."""

    Config = EspnetSettings

    def __init__(self, config: EspnetSettings, task: Task) -> None:
        super().__init__(config, task)
        self.espnet = _build(config.config, task.vocabulary)
        self.end = task.vocabulary
        self._config = config.config
        if config.faster_kernels:
            use_faster_kernels(self.espnet)
        self.has_ctc, self.has_decoder = self.espnet.ctc is not None, self.espnet.decoder is not None
        first_layers = self.espnet.preencoder or self.espnet.encoder
        first_layers.register_forward_pre_hook(_features_as_weights)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Leaves a front end without weights in fp32, as its mel filters meet an fp32 spectrum."""
        front_end = self.espnet.frontend
        if front_end is None or list(front_end.parameters()):
            return super().to(*args, **kwargs)
        self.espnet.frontend = None
        super().to(*args, **kwargs)
        self.espnet.frontend = front_end.to(next(self.parameters()).device)
        return self

    def measure_data(self, batches: Iterable[Batch]) -> None:
        if isinstance(self.espnet.normalize, _GlobalNormaliser):
            self.espnet.normalize.fit(self.espnet.frontend(batch["sound"], batch["samples"]) for batch in batches)

    def load_initial_weights(self) -> None:
        from espnet2.torch_utils.load_pretrained_model import load_pretrained_model

        skips_misfits = bool(self._config.get("ignore_init_mismatch"))
        for entry in initial_weights(self._config):
            before = {name: value.clone() for name, value in self.espnet.state_dict().items()}
            try:
                load_pretrained_model(str(Path(entry).expanduser()), self.espnet, skips_misfits)
            except Exception as error:  # torch and ESPnet raise many kinds
                raise InputError(f'init_param "{entry}" cannot be loaded: {type(error).__name__}: {error}') from None
            if all(torch.equal(before[name], value) for name, value in self.espnet.state_dict().items()):
                raise InputError(f'init_param "{entry}" changes no weight. Check its prefixes.')

    def losses(self, batch: Batch, step: Step) -> Iterator[Loss]:
        text = batch["tokens"].masked_fill(batch["tokens"] == 0, self.espnet.ignore_id)
        yield Loss(self.espnet(batch["sound"], batch["samples"], text, batch["token_counts"])[0].sum())

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        memory, lengths = self.espnet.encode(batch["sound"], batch["samples"])
        return memory[0] if isinstance(memory, tuple) else memory, lengths

    def ctc_logits(self, memory: Tensor) -> Tensor:
        return self.espnet.ctc.ctc_lo(memory)[..., : self.end]

    def decoder_logits(self, inputs: Tensor, memory: Tensor, lengths: Tensor) -> Tensor:
        return self.espnet.decoder(memory, lengths, inputs, torch.full_like(lengths, inputs.shape[1]))[0]
