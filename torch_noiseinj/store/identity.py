"""What the trials of a run depend on, and so whether a command continues, grows or contradicts a stored run.

Two kinds of keys matter. A *fixed* key, such as the seed, went into every finished measurement, so it must not change.
A *listed* key, such as the ridge, only says which points there are, so its list may gain values. Keys that have no
effect in a run, such as the strength of a method that it lacks, belong to neither kind.

A ``panel`` argument is a dict from each dotted key, such as ``ridge``, to the list of values that one panel of the run
gives it, or to ``None`` if the key is null.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch_noiseinj._util.printing import warn
from torch_noiseinj._util.trees import Tree, flatten
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.declared import KEYS, is_under, keys_with
from torch_noiseinj.config.key import Effect
from torch_noiseinj.config.points import COPIES_KEYS, METHOD_KEYS, SWEPT_KEYS, THEORY_KEYS, Setup, key_of
from torch_noiseinj.config.training import WhatIsTuned
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.config.user_code import SWEEP
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Frozen, Pretrained, feature_settings
from torch_noiseinj.features.fingerprint import Fingerprint
from torch_noiseinj.fit.solver import SOLVERS
from torch_noiseinj.store.configuration import Config, keys_of_other_sources, level_key
from torch_noiseinj.store.coverage import theory_tunes

CONTENTS = "data.path (its contents)"  # how messages call the digest of the samples
# Why a change that looks like growth cannot keep the finished work, by how its key starts.
_REASONS = {
    CONTENTS: "The samples have changed, or a key for reading them, or the way in which this release splits them",
    "tuning.folds": (
        "All points share one kind of cross-validation. Folds are needed by another loss, by words, by a ridge "
        "below 1e-6, and where the exact form of leaving one sample out meets repeated samples or over 128 copies"
    ),
    "tuning.": "The stored trials chose among the old candidates by the old rules, and might now choose otherwise",
    "fingerprints.": "The code or the weights behind it have changed, or a setting, or the way in which it is called",
}
# What a user probably meant who set a key that has no effect.
_HINTS = {
    "inputs.alignment": "inputs.alignment matters only with inputs.spread or inputs.power",
    "ridge": "Trained features have trainer.weight_decay in its place",
}


class RunIdentity(NamedTuple):
    """The keys that have an effect on a run's trials, with their values."""

    fixed: Tree
    listed: dict[str, list[Any]]

    @property
    def keys(self) -> set[str]:
        """The names of all these keys. A panel's key is there under its plain name too."""
        return with_top_level_names([*self.fixed, *self.listed])


class RunDefinition(NamedTuple):
    """What a run's trials are computed from: a configuration, and the data that it was applied to."""

    config: Config
    digest: str | None  # of the samples, if they were given
    folds: int | None  # that its cross-validation uses, which can depend on the samples and on a user's code

    @property
    def identity(self) -> RunIdentity:
        return identity(self.config, self.digest, self.folds)


def with_top_level_names(keys: Iterable[str]) -> set[str]:
    """Return the keys, and for each key of a panel its plain name too: ``ridge`` for ``panels.a.ridge``."""
    keys = set(keys)
    return keys | {key.split(".", 2)[2] for key in keys if key.startswith("panels.")}


def _keys_of_every_trial(config: Config) -> Tree:
    """Return the keys that go into every measurement, such as the seed, with their values.

    Those that belong to another data source or another solver than the run's are left out.
    """
    other_solvers = SOLVERS.keys() - {config.training.solver}  # a solver's keys are a group with its name
    names = keys_with(Effect.TRIALS) - other_solvers
    # A key that is declared with ``elsewhere`` counts only for the data sources that list it.
    names -= {name for name in names if KEYS[name].elsewhere and not is_under(name, config.source_kind.keys)}
    return {key: value for key, value in flatten(config.tree()).items() if is_under(key, names)}


def fingerprint_keys(config: Config) -> Tree:
    """Return the fingerprints of the user's code by their dotted keys, in the form that compares with a tolerance."""
    return {f"fingerprints.{label}": Fingerprint(text) for label, text in config.user_code.fingerprints.items()}


def _user_code_keys(config: Config, panel: Tree) -> RunIdentity:
    """Return the keys that describe the user's augmentations and networks, as far as a ``panel`` uses them."""
    code = config.user_code
    fixed = fingerprint_keys(config)
    listed: dict[str, list[Any]] = {"corruptions": code.corruptions} if code.corruptions else {}
    for name, entry in code.entries().items():
        if name in (*(panel["methods"] or ()), *code.corruptions):
            tuned_values = entry.values if entry.is_tuned else None  # values that are swept may grow instead
            fixed[f"custom.{name}"] = entry.recipe, entry.parameter, tuned_values
            listed[f"custom.{name}.{SWEEP}"] = entry.levels
    if Frozen.name in (panel["features"] or ()):
        fixed["network"] = code.network
    if Pretrained.name in (panel["features"] or ()):
        fixed["pretrained.image_size"] = code.pretrained.image_size  # its name acts through the fingerprint
    return RunIdentity(fixed, listed)


def _listed_keys(config: Config, panel: Tree) -> dict[str, list[Any]]:
    """Return those of a panel's lists of values that have an effect on its points.

    Left out are, for example, the strengths of a method that is not compared, and ``copies`` if nothing is perturbed.
    """
    methods = [method for method in panel["methods"] or () if method != "none"]
    # ``unused`` collects the fields of a point whose keys have no effect.
    used_by_features = {field for name in panel["features"] or () for field in FEATURE_MAPS[name].settings}
    unused = feature_settings() - used_by_features
    unused.add("features_per_sample" if panel["num_features"] else "num_features")
    if not methods or panel["formulation"] == ["limiting"]:
        unused |= set(COPIES_KEYS)
    overruled_by_solvers = [set(solver.own_settings) for solver in config.solvers_in(panel)]
    unused |= set.intersection(*overruled_by_solvers)
    unused |= {field for field, key in METHOD_KEYS.items() if set(key.only_for_methods).isdisjoint(methods)}
    strengths = [level_key(method) for method in methods if method not in config.user_code.custom]
    keys = ["methods", *(key_of(field) for field in SWEPT_KEYS if field not in unused), *strengths]
    of_other_sources = keys_of_other_sources(config)
    listed = {key: panel[key] for key in keys if panel[key] is not None and key not in of_other_sources}
    if not (panel["num_features"] or panel["features_per_sample"]):
        listed["num_features"] = [config.source_kind.default_width]
    listed.setdefault("train_samples", ["all"])  # so that a later list of sizes counts as losing this one
    return listed


def _tuning_keys_of(config: Config, panel: Tree, setup: Setup, folds: int | None) -> Tree:
    """Return the keys that steer the tuning of one ``setup``, a model with a method, and their values.

    On synthetic data with nothing set to ``tuned``, no key does. Where the theory tunes, only the metric does.
    Otherwise the trials cross-validate, as they always do on real data, and the solver says which keys that uses.
    """
    solver = config.solver_of(dict(setup.model))
    ridges = solver.own_settings.get("ridge") or panel["ridge"]  # a solver may overrule the user's ridges
    tunes_ridge = TUNED in (ridges or ())
    tunes_strength = setup.method != "none" and TUNED in (config.levels(panel, setup.method) or ())
    if config.is_synthetic and not (tunes_ridge or tunes_strength):
        return {}
    metric = {"metric": config.training.metric}
    # Whether the theory covers a user's teacher is known only once it is imported, so its tuning keys always count.
    if theory_tunes(config, setup) and config.source.teacher.function is None:
        return metric
    strength_name = None  # such as "std", if the key tuning.std lists the candidates; a user's method has its own
    if tunes_strength and setup.method not in config.user_code.custom:
        strength_name = AUGMENTATIONS[setup.method].level_name
    tuned = WhatIsTuned(ridge=tunes_ridge, strength=strength_name, folds=folds or config.training.tuning.folds)
    return metric | solver.tuning_keys(config.training, tuned)


def _tuning_keys(config: Config, panel: Tree, folds: int | None) -> Tree:
    """Return the keys that steer the tuning of any of a panel's models and methods, with their values.

    The theory may tune some combinations of a model and a method, and cross-validation the others. So this goes through
    every combination, as a setup, and joins their keys.
    """
    # A setup has one value for each of the fields ``THEORY_KEYS``, and ``key_of`` gives the key that sets a field.
    value_lists = panel | {"input_dim": [panel["input_dim"]]}  # the only one of them that is no list
    values_of_fields = [value_lists[key_of(field)] or () for field in THEORY_KEYS]
    keys: Tree = {}
    for method in panel["methods"] or ():
        has_user_code = method in config.user_code.custom or bool(config.user_code.corruptions)
        for values in itertools.product(*values_of_fields):
            model = tuple(zip(THEORY_KEYS, values, strict=True))
            keys |= _tuning_keys_of(config, panel, Setup(model, method, has_user_code), folds)
    return keys


def identity(config: Config, digest: str | None, folds: int | None = None) -> RunIdentity:
    """Return the keys that have an effect on a run's trials. Two runs with equal identities measure the same.

    ``digest`` is the hash of any given samples, and ``folds`` the number of folds that the cross-validation uses.
    """
    fixed = _keys_of_every_trial(config) | {CONTENTS: digest}
    listed: Tree = {}
    for panel_name, panel in config.grid.by_panel.items():
        prefix = f"panels.{panel_name}." if panel_name else ""
        user_code = _user_code_keys(config, panel)
        fixed |= {f"{prefix}input_dim": panel["input_dim"]} | _tuning_keys(config, panel, folds) | user_code.fixed
        listed |= {prefix + key: values for key, values in _listed_keys(config, panel).items()} | user_code.listed
    return RunIdentity(fixed, listed)


def keys_without_effect(config: Config, set_keys: Iterable[str]) -> list[str]:
    """Return the ``set_keys`` that are for a method, a feature map, a solver or data that the run does not have."""
    effective = identity(config, None).keys | keys_with(Effect.EXTRAS, Effect.SCHEDULE, Effect.REPORTS, Effect.PLACE)
    # These are harmless where they do not apply.
    effective |= {"copies", "metric", "tuning.leave_one_out", "tuning.patience", "panels"}
    if all(issubclass(FEATURE_MAPS[name], Fixed) for name in config.grid.all_values("features")):
        effective -= {"num_features", "features_per_sample"}
    if not config.is_synthetic:
        effective -= {"maps", "copies_margin"}
    spreads, powers = config.grid.all_values("inputs.spread"), config.grid.all_values("inputs.power")
    if spreads == [1] and powers == [0] and not config.reporting.map_axes:  # all inputs have the same variance
        effective -= {"inputs.alignment"}
    refused_if_unused = ("data", "pretrained", "network", "custom")
    return [key for key in set_keys if key not in effective and not is_under(key, refused_if_unused)]


def warn_of_keys_without_effect(config: Config, set_keys: Iterable[str]) -> None:
    """Warn of those ``set_keys`` that change nothing in the run, since the user probably forgot another key."""
    if unused := keys_without_effect(config, set_keys):
        hint = "".join(f". {_HINTS[key]}" for key in unused if key in _HINTS)
        warn(
            f"this run has nothing that {', '.join(unused)} would change: none of its methods or models uses that{hint}"
        )


def _changed_keys(old: RunDefinition, before: RunIdentity, after: RunIdentity) -> list[str]:
    """Return the fixed keys that went into the results of the ``old`` run, and whose value has changed.

    ``before`` is the old run's identity, and ``after`` the new run's. A key that the new run lacks counts as unchanged.
    """
    changed = [key for key, value in before.fixed.items() if after.fixed.get(key, value) != value]
    if old.config.schedule.trials == 0:  # it holds only predictions, which depend on the data's kind and the teacher
        trials_only = keys_with(Effect.TRIALS) - {"data.name", "teacher.name", "teacher.function"}
        return [key for key in changed if not is_under(key, trials_only)]
    return changed


def _shrunk_keys(before: RunIdentity, after: RunIdentity) -> list[str]:
    """Return the keys whose lists have lost values that they had ``before``."""
    shrunk = [key for key, values in before.listed.items() if not set(values) <= set(after.listed.get(key, ()))]
    # If a method is gone, so are its own keys. Naming those too would only confuse.
    return [key for key in shrunk if key in after.listed] if "methods" in shrunk else shrunk


def _reason_for(key: str) -> str | None:
    """Return the sentence that says why a change of this key cannot keep the finished trials, if there is one."""
    return next((reason for start, reason in _REASONS.items() if key.startswith(start)), None)


def conflict(old: RunDefinition, new: RunDefinition, *, may_shrink: bool = False) -> str | None:
    """Return in words why the ``new`` run cannot keep the measurements of the ``old`` one; ``None`` if it can.

    With ``may_shrink``, it is no conflict that the new run has only some of the old one's points.
    """
    before, after = old.identity, new.identity
    old_values, new_values = before.fixed | before.listed, after.fixed | after.listed
    changed = _changed_keys(old, before, after)
    shrunk = [] if may_shrink else _shrunk_keys(before, after)
    if "data.name" in changed:  # all other differences follow from that
        changed, shrunk = ["data.name"], []
    elif CONTENTS in changed:  # the samples differ, so name the ``data.*`` keys that may have caused that
        old_data, new_data = (flatten({"data": run.config.source.data.model_dump()}) for run in (old, new))
        changed += [key for key in old_data if old_data[key] != new_data[key]]
        old_values, new_values = old_values | old_data, new_values | new_data
    if not changed and not shrunk:
        return None
    changes = [
        f"{key} was {old_values[key]!s:.60}, is now {new_values.get(key)!s:.60}" for key in sorted({*changed, *shrunk})
    ]
    reasons = [_reason_for(key) for key in changed]
    if not changed:
        reasons.append("A list can gain values, but not lose any: give the old values along with the new")
    return ". ".join([f"a different run ({'; '.join(changes)})", *dict.fromkeys(filter(None, reasons))])
