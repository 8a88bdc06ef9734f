"""Loading a published checkpoint with `transformers`. No code that comes with one is ever run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch

from nanbench.errors import InputError

Kind = Literal["ctc", "whisper", "encoder"]
ATTENTION = {"eager": "eager", "fused": "sdpa"}
# The weights, a working copy, two gradients, and the half and widened copies that a backward pass keeps.
_BYTES_FOR_A_WEIGHT = 24


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, the network and a damaged file each raise kinds of their own
        words = " ".join(str(error).split())
        if isinstance(error.__cause__ or error, GatedRepoError) or "gated repo" in words:
            raise InputError(
                f"{name}: is gated. Accept its terms on its page, and log in with `hf auth login`."
            ) from None
        if "trust_remote_code" in words:
            raise InputError(f"{name}: needs code of its own, which nanbench never runs.") from None
        what = "cannot be loaded" if Path(name).is_dir() else "is no folder here, and cannot be fetched from the hub"
        raise InputError(f"{name}: {what} ({words.partition('. ')[0][:200]}).") from None


def memory_bytes() -> int:
    limits = [path.read_text().strip() for path in [Path("/sys/fs/cgroup/memory.max")] if path.exists()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def _kind_and_class(name: str, config: Any) -> tuple[Kind, Any]:
    import transformers as hub

    if config.model_type == "whisper":
        return "whisper", hub.AutoModelForSpeechSeq2Seq
    if any(architecture.endswith("ForCTC") for architecture in config.architectures or ()):
        return "ctc", hub.AutoModelForCTC
    bare = hub.MODEL_MAPPING.get(type(config), None)
    if getattr(bare, "main_input_name", None) in ("input_values", "input_features") and not config.is_encoder_decoder:
        return "encoder", hub.AutoModel
    raise InputError(f'{name}: is of the kind "{config.model_type}", and not a CTC model, Whisper or a speech encoder.')


def load_published(name: str, attention: str = "eager", **changes: Any) -> tuple[Kind, Any, Any, Any]:
    """Returns its kind, the model in fp32, its feature extractor, and its tokenizer unless it is a bare encoder."""
    import transformers as hub

    hub.logging.set_verbosity_error()
    hub.logging.disable_progress_bar()
    with _refusing(name):
        config = hub.AutoConfig.from_pretrained(name, trust_remote_code=False, **changes)
        kind, auto = _kind_and_class(name, config)
        with torch.device("meta"):
            count = sum(weight.numel() for weight in auto.from_config(config, trust_remote_code=False).parameters())
        needed = count * _BYTES_FOR_A_WEIGHT
        if needed > memory_bytes():
            raise InputError(
                f"{name}: its {count / 1e6:,.0f}M weights need about {needed / 2**30:,.0f} GB with their gradients, "
                f"and this machine has {memory_bytes() / 2**30:.0f} GB."
            )
        options = {
            "attn_implementation": ATTENTION.get(attention, attention),
            "dtype": torch.float32,
            "weights_only": True,
        }
        model = auto.from_pretrained(name, config=config, trust_remote_code=False, **options)
        extractor = hub.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        tokenizer = None if kind == "encoder" else hub.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return kind, model.eval(), extractor, tokenizer
