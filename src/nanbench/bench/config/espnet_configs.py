"""What becomes of each key of an ESPnet2 ASR training config: it is honoured, replaced by a setting, or refused."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nanbench.errors import InputError, suggestion

ESPNET_PARTS = ("frontend", "specaug", "normalize", "preencoder", "encoder", "postencoder", "decoder", "ctc", "model")
_MODEL_KEYS = ("init", *ESPNET_PARTS, *(f"{part}_conf" for part in ESPNET_PARTS))
_WEIGHT_KEYS = ("freeze_param", "init_param", "ignore_init_mismatch")
# The optimizer, schedule, batches, units and precision are the recipe's. The rest only runs ESPnet's own trainer.
_REPLACED = re.compile(
    r"""(optim|scheduler|exclude_weight_decay)(_conf)? | accum_grad | grad_clip(_type)? | max_epoch | patience | seed
    | (valid_)?(batch|max_cache|iterator)_\w+ | fold_length | sort_\w+ | shuffle_\w+ | drop_last_iter | chunk_\w+
    | num_(workers|iters_per_epoch|cache_chunks|att_plot) | token_(list|type) | bpemodel | use_(amp|preprocessor|tf32)
    | train_dtype | \w+_criterion | keep_nbest_models | nbest_\w+ | ngpu | resume | min_batch_size
    | (train|valid)_(shape_file|data_path_and_name_and_type)
    | (use_)?(log|wandb|tensorboard|matplotlib|cudnn|dist|ddp|multiprocessing|sharded|gradient_as)(_\w+)?
    | config | output_dir | required | version | distributed | local_rank | unused_parameters | save_strategy
    | create_graph_in_tensorboard | detect_anomaly
    | multiple_iterator | category_sample_size | \w*(sampling|scaling)_factor""",
    re.VERBOSE,
)
# ESPnet's own defaults, with which these do nothing.
_IDLE = {
    "adapter": "lora",
    "preprocessor": "default",
    "rir_apply_prob": 1.0,
    "noise_apply_prob": 1.0,
    "noise_db_range": "13_15",
    "short_noise_thres": 0.5,
}


def honoured(whole: Mapping[str, Any], where: object) -> dict[str, Any]:
    if "encoder" not in whole:
        raise InputError(f'{where}: not an ESPnet2 ASR training config (it has no "encoder")')
    for key, value in whole.items():
        is_known = key in (*_MODEL_KEYS, *_WEIGHT_KEYS) or _REPLACED.fullmatch(str(key))
        if value and not is_known and _IDLE.get(key) != value:
            near = suggestion(str(key), (*_MODEL_KEYS, *_WEIGHT_KEYS)).partition("Choose from")[0]
            raise InputError(
                f'{where}: nanbench cannot honour the key "{key}". {near or "Remove it to train without it"}'.strip()
            )
    return {key: value for key, value in whole.items() if key in _MODEL_KEYS or (key in _WEIGHT_KEYS and value)}


def initial_weights(config: Mapping[str, Any]) -> list[str]:
    """Each is FILE:SOURCE:DESTINATION:EXCLUDED, of which only the file is required."""
    entries = config.get("init_param") or []
    if isinstance(entries, str):
        return [entries]
    return list(map(str, entries))


def initial_weight_files(config: Mapping[str, Any]) -> list[Path]:
    return [Path(entry.partition(":")[0]).expanduser() for entry in initial_weights(config)]
