"""A published CTC checkpoint in each precision: its word errors, and the headroom of each layer."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanbench.bench.config.protocol import PRECISIONS, PROTOCOL
from nanbench.bench.config.schema import Gpu
from nanbench.bench.corpora.clip import SAMPLE_RATE, Split, first_by_hash
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.progress import progress
from nanbench.bench.report.pretrained import FORMAT, Pretrained
from nanbench.bench.runtime import devices, machine
from nanbench.bench.scoring.wer import WordErrors
from nanbench.diagnosis.ranges import ForecastingMeter
from nanbench.errors import InputError
from nanbench.files import read_json, write_json
from nanbench.precision.policy import arithmetic

_SAVED_EVERY = 5  # utterances


class _Recogniser:
    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCTC, AutoProcessor

        try:
            self._processor = AutoProcessor.from_pretrained(name)
            # Eager attention holds its scores in a tensor, where they can be measured and can overflow.
            self.model = AutoModelForCTC.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{name}: cannot be loaded as a CTC model ({str(error).splitlines()[0]})") from None
        self.model.to(device).eval()
        self.device = device

    @torch.no_grad()
    def transcribe(self, sound: np.ndarray) -> str | None:
        """Greedily, and alone, so that there is no padding. None if a logit is not finite."""
        inputs = self._processor(audio=sound / np.float32(32768), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        # In numpy, so that the meter does not take the check for the model's own work.
        logits = self.model(**inputs.to(self.device)).logits[0].float().cpu().numpy()
        return str(self._processor.tokenizer.decode(logits.argmax(-1).tolist())) if np.isfinite(logits).all() else None

    @contextmanager
    def forecasting(self, meter: ForecastingMeter) -> Iterator[None]:
        with meter.measuring(self.model), meter.forecasting():
            yield


def _revision(name: str) -> str | None:
    """The hub's commit, which names the folder of a downloaded model."""
    from huggingface_hub import try_to_load_from_cache

    path = None if Path(name).exists() else try_to_load_from_cache(name, "config.json")
    return Path(path).parent.name if isinstance(path, str) else None


def _by_layer(meter: ForecastingMeter, model: torch.nn.Module, before: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tightest module of each numbered layer so far, in the model's order."""
    ranges, layers = meter.ranges(), {layer["layer"]: layer for layer in before}
    for name in (name for name, _ in model.named_modules() if name in ranges):
        layer = numbered[0] if (numbered := re.match(r".*?\.\d+\b", name)) else name
        if ranges[name].largest > layers.get(layer, {"largest": 0})["largest"]:
            module = name.removeprefix(layer).lstrip(".")
            layers[layer] = {"layer": layer, "module": module, "op": ranges[name].op, "largest": ranges[name].largest}
    return list(layers.values())


def _catch_up(stored: dict[str, Any], recogniser: _Recogniser, test: Split, chosen: list[int]) -> None:
    """Adds to each precision's reading those of `chosen` that it lacks."""
    for precision in PRECISIONS:
        reading = stored["readings"].get(precision, {"tally": [], "nonfinite": 0})
        errors, meter = WordErrors.from_tally(reading["tally"]), ForecastingMeter(torch.float16)
        new = chosen[errors.utterances :]
        with ExitStack() as stack:
            stack.enter_context(arithmetic(precision, whole_model=False, device=recogniser.device))
            if precision == "fp32":
                stack.enter_context(recogniser.forecasting(meter))
            heard = [recogniser.transcribe(test.sound(index)) for index in new]
        errors += WordErrors.between((test.texts[index] for index in new), (text or "" for text in heard))
        stored["readings"][precision] = {"tally": errors.tally, "nonfinite": reading["nonfinite"] + heard.count(None)}
        stored["layers"] = _by_layer(meter, recogniser.model, stored["layers"])
    stored |= {"utterances": len(chosen), "seconds": round(int(test.samples[chosen].sum()) / SAMPLE_RATE, 2)}


def measure(name: str, corpus: Corpus, utterances: int | None, path: Path) -> None:
    """Goes on from what `path` holds, and writes it every few utterances, each time whole."""
    test, device = corpus.test, devices.find_device()
    chosen = first_by_hash(test.ids, range(len(test)), utterances)
    if not chosen:
        raise InputError(f"{corpus.folder}: has no test utterances.")
    machine.keep_freed_memory()
    recogniser = _Recogniser(name, device)
    about = {
        "format": FORMAT,
        "protocol": PROTOCOL,
        "model": name,
        "revision": _revision(name),
        "parameters": sum(weight.numel() for weight in recogniser.model.parameters()),
        "corpus": corpus.summary["corpus"],
        "fingerprint": corpus.summary["fingerprint"],
        "listed": len(test) + corpus.summary["splits"]["test"]["lost"],
        "hardware": machine.hardware(device),
        "emulated": device.type == "cpu",
        "gpu": devices.set_gpu_arithmetic(Gpu(), device),
    }
    stored: dict[str, Any] = about | {"utterances": 0, "seconds": 0, "readings": {}, "layers": []}
    if path.exists():
        Pretrained.checked(stored := read_json(path), path)  # which refuses a damaged one
        stored["revision"] = stored.get("revision") or about["revision"]
        stored["protocol"] = PROTOCOL  # no correction touches a forward pass under autocast
    if any(stored.get(key) != value for key, value in about.items()) or stored["utterances"] > len(chosen):
        raise InputError(f"{path}: is of another model, data or machine, or of more utterances. Choose another --out.")
    code = {"versions": machine.versions(), "commit": machine.commit()}
    with progress(name, len(chosen)) as show:
        for count in [*range(stored["utterances"] or _SAVED_EVERY, len(chosen), _SAVED_EVERY), len(chosen)]:
            _catch_up(stored, recogniser, test, chosen[:count])
            write_json(path, stored | code)
            show(count, "")
