"""Finding recipes, and resolving one with a size, a variant and overrides."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from nanbench.bench.config.own_code import load_python
from nanbench.bench.config.own_remedies import remedy_file, remedy_files, variant_fields
from nanbench.bench.config.schema import Config
from nanbench.bench.config.settings import Settings, overridden, read_yaml, validated
from nanbench.bench.config.systems import BUILT_IN
from nanbench.bench.home import HOME
from nanbench.errors import InputError, require_known


class Variant(Settings):
    """This is a named change to a recipe's settings."""

    about: str
    title: str = ""  # a few words that name it in a table
    changes: Literal["nothing", "model", "training"] = "nothing"
    set: dict[str, Any] = Field(default_factory=dict)


class Recipe(Settings):
    """This is a recipe.yaml: a system's settings, with its sizes and its variants."""

    about: str
    title: str = ""
    healthy_loss: dict[Literal["pretraining", "training"], float] = Field(default_factory=dict)  # held out, by stage
    settings: dict[str, Any]
    sizes: dict[str, dict[str, Any]]
    variants: dict[str, Variant]


def recipe_folders() -> list[Path]:
    """Returns the built-in folder, then the user's own, whose names win."""
    return [HOME / "recipes", Path.cwd() / "recipes"]


def recipe_files() -> dict[str, Path]:
    return {path.parent.name: path for folder in recipe_folders() for path in sorted(folder.glob("*/recipe.yaml"))}


def find_recipe(name: str, where: object = "") -> tuple[Path, Recipe]:
    files = recipe_files()
    require_known("recipe", name, files, where)
    return files[name], _read_recipe(files[name], files[name].stat().st_mtime_ns)


@functools.cache
def _read_recipe(path: Path, _modified: int) -> Recipe:
    return validated(Recipe, read_yaml(path), path)


def own_model(recipe: str, system: str) -> Any:
    """Returns the class `Model` of the Python file that the user's recipe names.

    `system` may come from someone else's record or model, so it counts only if the recipe here names it too.
    """
    path, own = find_recipe(recipe)
    layers = [own.settings, *own.sizes.values(), *(variant.set for variant in own.variants.values())]
    if system not in [layer.get("system") for layer in layers]:
        raise InputError(f'{path}: does not name "{system}" as its "system", so that file is not run.')
    file = path.parent / system
    if not file.is_file():
        raise InputError(f'{file}: not found, though its recipe names it as the "system".')
    module = load_python(file)
    if not hasattr(module, "Model"):
        raise InputError(f"{file}: defines no class named Model.")
    return module.Model


def system_settings(recipe: str, system: str) -> type[Settings]:
    if system.endswith(".py"):
        return own_model(recipe, system).Config
    require_known("system", system, BUILT_IN, f"recipe {recipe}")
    return BUILT_IN[system]


def find_variant(recipe: str, name: str) -> Variant | None:
    """Returns one of the recipe's variants, or a remedy of the user's own."""
    if recipe in recipe_files() and (variant := find_recipe(recipe)[1].variants.get(name)):
        return variant
    if name in remedy_files():
        return Variant(**variant_fields(name))
    return None


def resolve(name: str, variant: str, size: str, overrides: Mapping[str, Any], source: object = "--set") -> Config:
    """`source` says where the overrides come from, so that an error blames the right place."""
    path, recipe = find_recipe(name)
    require_known("variant", variant, [*recipe.variants, *remedy_files()], f"recipe {name}")
    require_known("size", size, recipe.sizes, f"recipe {name}")
    changes = recipe.variants[variant].set if variant in recipe.variants else {"remedy": variant}
    if variant in remedy_files() and changes.get("remedy") != variant:
        raise InputError(f'{remedy_file(variant)}: the recipe {name} has a variant "{variant}" too. Rename the file.')
    values = overridden(overridden(overridden({}, recipe.settings), recipe.sizes[size]), changes)
    config = checked(name, values, path)
    if overrides:
        return checked(name, overridden(values, overrides), source)
    return config


def checked(name: str, values: dict[str, Any], where: object) -> Config:
    config = validated(Config, values, where)
    model = validated(system_settings(name, config.system), config.model, where, ("model",))
    if config.scaler.initial <= config.scaler.floor:
        raise InputError(f'{where}: "scaler.initial" must be above "scaler.floor".')
    return config.model_copy(update={"model": model.model_dump(mode="json")})
