"""Recipes, remedies and causes, named in words."""

from collections import Counter
from collections.abc import Iterable

from nanbench.bench.config.recipes import Recipe, find_recipe, recipe_files
from nanbench.bench.records import Record
from nanbench.diagnosis.findings import Diagnosis, operation_words

_OPERATIONS = {
    "add": "a sum",
    "add_": "an in-place sum",
    "addmm": "a linear layer",
    "bmm": "a matrix product",
    "convolution": "a convolution",
    "log": "a logarithm",
    "mm": "a matrix product",
    "mul": "a product",
    "native_batch_norm": "a BatchNorm",
}
_PLACES = {
    "attention": "the attention",
    "self_attn": "the attention",
    "skip": "a skip connection",
    "feed_forward": "a feed-forward layer",
    "front_end": "the front end",
    "discriminator": "the discriminator",
    "convolution": "the convolution module",
}


def _recipe(name: str) -> Recipe | None:
    return find_recipe(name)[1] if name in recipe_files() else None


def recipe_title(name: str) -> str:
    return found.title or name if (found := _recipe(name)) else name


def variant_title(recipe: str, name: str) -> str:
    variant = found.variants.get(name) if (found := _recipe(recipe)) else None
    return (variant and variant.title) or ("as reported" if name == "reported" else name)


def _birth(cause: Diagnosis) -> str:
    module = cause.module or "the top level"
    if cause.phase == "state" and cause.spoilt == "buffers" and module.endswith("norm"):
        return "a norm's running statistics"
    place = next((words for name, words in _PLACES.items() if name in module), module)
    if not cause.op:
        return f"the {cause.phase} of {place}"
    operation = _OPERATIONS.get(cause.op) or operation_words(cause.op)
    return f"{'the gradient of ' * (cause.phase == 'backward')}{operation} in {place}"


def births(runs: Iterable[Record]) -> str:
    """Where these runs' non-finite values were born, the commonest place first."""
    found = Counter(_birth(run.diagnosis) for run in runs if run.diagnosis and run.diagnosis.phase)
    return "; ".join(words + f" ({count})" * (len(found) > 1) for words, count in found.most_common())


def span_text(values: Iterable[float], style: str = "g") -> str:
    """Such as "3" or "3 to 5"."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, style) for value in ordered[:1] + ordered[-1:]))
