"""Recipes, workloads, remedies and causes, named in words."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from nanbench.bench.analysis.grouping import Row, Workload
from nanbench.bench.analysis.statistics import Difference
from nanbench.bench.config.recipes import Recipe, find_recipe, find_variant, recipe_files
from nanbench.bench.records import Record
from nanbench.findings.diagnosis import Diagnosis, operation_words

NO_DIFFERENCE = "no difference shown"
_OPERATIONS = {
    "add": "a sum",
    "add_": "an in-place sum",
    "addmm": "a linear layer",
    "bmm": "a matrix product",
    "convolution": "a convolution",
    "log": "a logarithm",
    "mm": "a matrix product",
    "mul": "a product",
    "native_batch_norm": "a batch norm",
}
_PLACES = {
    "attention": "the attention",
    "self_attn": "the attention",
    "src_attn": "the attention",
    "skip": "a skip connection",
    "feed_forward": "a feed-forward block",
    r"^transformer\.layers\.\d+\.(expand|project)$": "a feed-forward block",  # Voicebox's
    r"^transformer\.layers\.\d+$": "a Transformer layer",
    r"^positions$": "the position embedding",
    "front_end": "the front end",
    "discriminator": "the discriminator",
    "convolution": "the convolution module",
}


def _recipe(name: str) -> Recipe | None:
    return find_recipe(name)[1] if name in recipe_files() else None


def recipe_title(name: str) -> str:
    found = _recipe(name)
    return found.title or name if found else name


def variant_title(recipe: str, name: str) -> str:
    variant = find_variant(recipe, name)
    if variant and variant.title:
        return variant.title
    return "as reported" if name == "reported" else name


def variant_changes(recipe: str, name: str) -> str:
    """Says what it changes besides rounding."""
    variant = find_variant(recipe, name)
    return variant.changes if variant else ""


def settings_text(recipe: str, settings: Mapping[str, Any]) -> str:
    """Names them by the title of the variant that sets just these, if there is one."""
    found = _recipe(recipe)
    variants = found.variants.values() if settings and found else ()
    title = next((variant.title for variant in variants if variant.set == settings), "")
    return title or ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())


def workload_text(workload: Workload) -> str:
    if workload.stress == 1:
        return workload.name
    if workload.is_ramp:
        return f"{workload.name}, to ×{workload.stress:g}"
    return f"{workload.name}, ×{workload.stress:g}"


def row_text(row: Row) -> str:
    first = row.runs[0]
    words = [workload_text(row.workload)]
    if row.workload.is_long:
        words.append(f"{first.budget:,} updates")
    elif first.is_short:
        words.append(f"{first.budget} of {first.full_budget} updates")
    if row.settings:
        words.append(settings_text(row.workload.recipe, row.settings))
    if row.repeat > 1:
        words.append(f"again ({row.repeat})")
    return ", ".join(words)


def difference_text(difference: Difference) -> str:
    mean, low, high, *_ = difference
    if difference.is_shown:
        return f"{mean:+.1f} ({low:.1f} to {high:.1f})"
    return NO_DIFFERENCE


def _origin(cause: Diagnosis) -> str:
    module = cause.module or "the top level"
    if cause.phase == "state" and cause.spoilt == "buffers" and module.endswith("norm"):
        return "a norm's running statistics"
    place = next((words for pattern, words in _PLACES.items() if re.search(pattern, module)), module)
    if not cause.op:
        return f"the {cause.phase} of {place}"
    operation = _OPERATIONS.get(cause.op) or operation_words(cause.op)
    if cause.phase == "backward":
        operation = f"the gradient of {operation}"
    return f"{operation} in {place}"


def origins(runs: Iterable[Record]) -> str:
    """Says where these runs' non-finite values first appeared, the commonest place first."""
    found = Counter(_origin(run.diagnosis) for run in runs if run.diagnosis and run.diagnosis.phase)
    if len(found) == 1:
        return next(iter(found))
    return "; ".join(f"{words} ({count})" for words, count in found.most_common())


def rate_text(rate: float) -> str:
    """Gives up to three digits of a learning rate, such as "2e-5" or "1.25e-3"."""
    digits, exponent = f"{rate:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def span_text(values: Iterable[float], style: str = "g") -> str:
    """Returns their range, such as "3" or "3 to 5"."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, style) for value in ordered[:1] + ordered[-1:]))
