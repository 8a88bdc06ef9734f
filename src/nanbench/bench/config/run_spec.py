"""What one run is to train, and the key that says when two runs are the same."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nanbench.bench.config.espnet_configs import initial_weight_files
from nanbench.bench.config.own_code import files_digest, own_sources
from nanbench.bench.config.own_remedies import remedy_file
from nanbench.bench.config.protocol import (
    BASELINES,
    BF16_TRUE,
    EVERY_PRECISION,
    PROTOCOL,
    earliest_protocol,
    number_format,
)
from nanbench.bench.config.recipes import checked, find_recipe, own_model, resolve
from nanbench.bench.config.sameness import effective
from nanbench.bench.config.schema import Config, Stage
from nanbench.bench.records import Parent, Record
from nanbench.errors import InputError, require_known


def digest(value: Any, protocol: int = 1) -> str:
    return hashlib.sha256(json.dumps([protocol, value], sort_keys=True).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class RunSpec:
    """This says what to train: a recipe's settings, with one variant, precision, stress and seed."""

    recipe: str
    variant: str
    precision: str
    size: str
    stress: float
    seed: int
    overrides: Mapping[str, Any]
    config: Config
    protocol: int = PROTOCOL
    parent: Parent | None = None

    @classmethod
    def of(
        cls,
        recipe: str,
        variant: str = "reported",
        precision: str = "fp32",
        size: str = "tiny",
        stress: float = 1,
        seed: int = 0,
        overrides: Mapping[str, Any] | None = None,
        source: object = "--set",
    ) -> "RunSpec":
        config = resolve(recipe, variant, size, overrides or {}, source)
        return cls(recipe, variant, "fp32", size, 1.0, 0, dict(overrides or {}), config).at(precision, stress, seed)

    @classmethod
    def recorded(cls, record: Record, where: object) -> "RunSpec":
        """Rebuilds it with the record's own settings, whatever its recipe's file says today."""
        if record.protocol > PROTOCOL:
            raise InputError(f"{where}: of protocol {record.protocol}, not {PROTOCOL}. Run it at its own commit.")
        if record.is_ramp:
            raise InputError(f"{where}: is of a ramp, which nanbench no longer trains. Run it at its own commit.")
        config = checked(record.recipe, record.config, where)
        names = (record.recipe, record.variant, "fp32", record.size)
        spec = cls(*names, 1.0, 0, record.overrides, config, parent=record.parent)
        spec = spec.at(record.precision, record.stress, record.seed)
        vars(spec)["full_budget"] = record.full_budget  # the recipe may have lost this variant since
        if replace(spec, protocol=record.protocol).key != record.key:
            raise InputError(
                f"{where}: its key is not that of its settings: it was edited, its teacher has changed, "
                "or they named files on the machine that trained it."
            )
        return spec

    def at(self, precision: str, stress: float, seed: int) -> "RunSpec":
        """Returns the same settings elsewhere on the other three axes.

        What follows from them is not worked out again.
        """
        require_known("precision", precision, EVERY_PRECISION)
        if not 0 < stress <= 1e9:
            raise InputError(f"The stress cannot be {stress}: it multiplies the learning rate, from above 0 to 1e9.")
        if not 0 <= seed < 2**32:
            raise InputError(f"The seed cannot be {seed}: it runs from 0 to {2**32 - 1}.")
        spec = replace(self, precision=precision, stress=float(stress), seed=seed)
        vars(spec).update({name: getattr(self, name) for name in ("teacher", "settings_key", "targets_key", "code")})
        return spec

    @cached_property
    def settings_key(self) -> str:
        teacher = self.teacher
        return digest([self.config.model_dump(mode="json"), teacher and teacher.key])

    @cached_property
    def key(self) -> str:
        axes = [self.recipe, self.variant, self.precision, self.size, self.stress, self.seed, self.settings_key]
        axes += [self.parent.key, self.parent.update] if self.parent else []
        return digest(axes, min(self.protocol, earliest_protocol(self.precision, vars(self.config))))

    @property
    def computation(self) -> str:
        """It is equal for runs that give the same numbers, as `reported` and `fixed` often do in fp32."""
        axes = [self.recipe, self.precision, self.stress, self.seed, self.teacher and self.teacher.key]
        return digest([*axes, effective(self.config, self.precision), self.parent and self.parent.model_dump()])

    @property
    def pretraining_key(self) -> str | None:
        """It is equal for runs that differ only in how they fine-tune. It is None if they share no pre-training."""
        config = self.config
        if (
            self.parent
            or config.rollbacks
            or config.watch_mend
            or not 0 < config.pretraining_updates < config.last_update
        ):
            return None
        settings = {
            key: value for key, value in effective(config, self.precision).items() if key not in Stage.model_fields
        }
        axes = [self.recipe, self.precision, self.stress, self.seed, self.teacher and self.teacher.key]
        return digest([*axes, settings], min(self.protocol, earliest_protocol(self.precision, vars(config))))

    @property
    def own_files(self) -> list[Path]:
        """These are the user's files that decide this run, and that its settings only name."""
        config = self.config
        files = [find_recipe(self.recipe)[0].parent / config.system] if config.system.endswith(".py") else []
        files += [remedy_file(config.remedy)] if config.remedy else []
        files += initial_weight_files(config.model["config"]) if config.system == "espnet" else []
        return files + (self.teacher.own_files if self.teacher else [])

    @cached_property
    def code(self) -> str | None:
        """This is a digest of the user's own files.

        It is no part of the key, as an edit must never start weeks of training by itself.
        """
        return files_digest(self.own_files)

    @property
    def stands_for(self) -> list[str]:
        """These are the variants, of `reported` and `fixed`, that would be this same computation."""
        axes = (self.precision, self.size, self.stress, self.seed, self.overrides)
        found = []
        for name in BASELINES:
            with suppress(InputError):  # the recipe may lack it
                if replace(RunSpec.of(self.recipe, name, *axes), parent=self.parent).computation == self.computation:
                    found.append(name)
        return [name for name in found if name != self.variant]

    @property
    def number_format(self) -> str:
        return number_format(self.precision)

    @property
    def is_whole_model(self) -> bool:
        """Says whether the model's own weights are in that format, in place of autocast."""
        return self.precision == BF16_TRUE or self.config.half == "whole-model"

    @property
    def rounding(self) -> str:
        """Says how a step reaches the weights. Only bf16-true can do without master weights."""
        if self.precision == BF16_TRUE:
            return self.config.rounding
        return "master"

    @property
    def reads_video(self) -> bool:
        """Says whether this run, or its teacher, needs the mouths. No built-in model is loaded to tell."""
        system = self.config.system
        if system.endswith(".py"):
            # A model may decide in its constructor, which only its source shows.
            sources = own_sources(find_recipe(self.recipe)[0].parent / system)
            reads = own_model(self.recipe, system).needs_video or any("needs_video" in text for text in sources)
        else:
            reads = system == "mirgan" or bool(self.config.model.get("video"))
        return reads or bool(self.teacher and self.teacher.reads_video)

    @cached_property
    def full_budget(self) -> int:
        """This is the recipe's own count of updates. A run with fewer is marked as short."""
        return resolve(self.recipe, self.variant, self.size, {}).updates

    @property
    def name(self) -> str:
        return f"{self.recipe}/{self.variant}-{self.precision}-x{self.stress:g}-seed{self.seed}"

    @cached_property
    def teacher(self) -> "RunSpec | None":
        """This is the run whose model makes this one's labels."""
        labels = self.config.labels
        if labels is None or labels.kind == "mfcc":
            return None
        if labels.teacher is None:
            raise InputError(f'recipe {self.recipe}: labels of kind "{labels.kind}" need a "labels.teacher".')
        budget = {"updates": labels.teacher.updates} if labels.teacher.updates else {}
        return RunSpec.of(
            labels.teacher.recipe, labels.teacher.variant, size=labels.teacher.size or self.size, overrides=budget
        )

    @cached_property
    def targets_key(self) -> str | None:
        """Names the subword units and frame labels that this run needs, which other runs may share."""
        labels = self.config.labels
        units = self.config.units
        teacher = self.teacher
        if labels is None and units.kind == "characters":
            return None
        return digest([units.model_dump(), labels and labels.model_dump(exclude={"teacher"}), teacher and teacher.key])
