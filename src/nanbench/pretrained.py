"""A published CTC checkpoint in each precision: its word errors, and the headroom of each layer."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanbench import records
from nanbench.configuration.schema import Gpu
from nanbench.corpora.clip import SAMPLE_RATE, stable_hash
from nanbench.corpora.store import Corpus
from nanbench.diagnosis.ranges import ForecastingMeter
from nanbench.errors import InputError
from nanbench.files import read_json, write_json
from nanbench.precision.policy import arithmetic
from nanbench.progress import progress
from nanbench.report.pretrained import FORMAT
from nanbench.scoring.wer import WordErrors
from nanbench.training import devices, machine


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
        self._device = device

    @torch.no_grad()
    def transcribe(self, sound: np.ndarray) -> str | None:
        """Greedily, and alone, so that there is no padding. None if a logit is not finite."""
        inputs = self._processor(audio=sound / np.float32(32768), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        logits = self.model(**inputs.to(self._device)).logits[0]
        return str(self._processor.tokenizer.decode(logits.argmax(-1).tolist())) if logits.isfinite().all() else None

    @contextmanager
    def forecasting(self, meter: ForecastingMeter) -> Iterator[None]:
        with meter.measuring(self.model), meter.forecasting():
            yield


def _by_layer(meter: ForecastingMeter, model: torch.nn.Module) -> list[dict[str, Any]]:
    """The tightest module of each numbered layer, in the model's order."""
    ranges, layers = meter.ranges(), dict[str, dict[str, Any]]()
    for name in (name for name, _ in model.named_modules() if name in ranges):
        layer = numbered[0] if (numbered := re.match(r".*?\.\d+\b", name)) else name
        if ranges[name].largest > layers.get(layer, {"largest": 0})["largest"]:
            module = name.removeprefix(layer).lstrip(".")
            layers[layer] = {"layer": layer, "module": module, "op": ranges[name].op, "largest": ranges[name].largest}
    return list(layers.values())


def measure(name: str, corpus: Corpus, utterances: int | None, path: Path) -> None:
    """Writes `path` after each precision, and goes on from what it holds."""
    test, device = corpus.test, devices.find_device()
    chosen = sorted(range(len(test)), key=lambda index: stable_hash(test.ids[index]))[:utterances]
    if not chosen:
        raise InputError(f"{corpus.folder}: has no test utterances.")
    machine.keep_freed_memory()
    recogniser = _Recogniser(name, device)
    about = {
        "format": FORMAT,
        "protocol": records.PROTOCOL,
        "model": name,
        "revision": getattr(recogniser.model.config, "_commit_hash", None),
        "parameters": sum(weight.numel() for weight in recogniser.model.parameters()),
        "corpus": corpus.summary["corpus"],
        "fingerprint": corpus.summary["fingerprint"],
        "utterances": len(chosen),
        "listed": len(test) + corpus.summary["splits"]["test"]["lost"],
        "seconds": round(int(test.samples[chosen].sum()) / SAMPLE_RATE, 2),
        "hardware": machine.hardware(device),
        "emulated": device.type == "cpu",
        "gpu": devices.set_gpu_arithmetic(Gpu(), device),
    }
    stored = read_json(path) if path.exists() else about | {"readings": {}, "layers": []}
    if any(stored.get(key) != value for key, value in about.items()):
        raise InputError(f"{path}: is of another model, data or machine. Choose another --out.")
    for precision in (name for name in records.PRECISIONS if name not in stored["readings"]):
        meter, heard = ForecastingMeter(torch.float16), list[str | None]()
        with ExitStack() as stack:
            show = stack.enter_context(progress(f"{name} in {precision}", len(chosen)))
            stack.enter_context(arithmetic(precision, whole_model=False, device=device))
            if precision == "fp32":
                stack.enter_context(recogniser.forecasting(meter))
            for index in chosen:
                heard.append(recogniser.transcribe(test.sound(index)))
                show(len(heard), "")
        errors = WordErrors.between((test.texts[index] for index in chosen), (text or "" for text in heard))
        stored["readings"][precision] = {"tally": errors.tally, "nonfinite": heard.count(None)}
        stored["layers"] += _by_layer(meter, recogniser.model)
        write_json(path, stored | {"versions": machine.versions(), "commit": machine.commit()})
