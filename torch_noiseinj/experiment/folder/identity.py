"""What the trials of a run depend on, and so whether a command continues, grows or contradicts a stored run."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.experiment.config import Config, Reporting, Schedule, level_key
from torch_noiseinj.experiment.own_keys import SWEEP
from torch_noiseinj.experiment.records import Setup
from torch_noiseinj.experiment.theory_at import theory_tunes
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Frozen, Pretrained
from torch_noiseinj.schema import TUNED, flatten

CONTENTS = "data.path (its contents)"
_LARGEST = "the largest samples_per_dim"
# Why a change that looks like growth cannot keep the finished work, by how its key starts.
_REASONS = {
    "tuning.folds": (
        "All points share one kind of cross-validation. Folds are needed by another loss, by words, by a ridge "
        "below 1e-6, and where the exact form of leaving one sample out meets repeated samples or over 128 copies"
    ),
    "tuning.": "The stored trials chose among the old candidates by the old rules, and might now choose otherwise",
    "fingerprints.": "The code or the weights behind it have changed, or a setting, or the way in which it is called",
    _LARGEST: "Label noise is drawn for the largest size at once, so a larger one would change the stored labels",
}
_ONLY_FOR_TRIALS = ("seed", "test_samples", "dtype", "solver", "sgd.", "equivalence", _LARGEST)

Keys = dict[str, Any]


class Identity(NamedTuple):
    """The keys that have an effect on the trials."""

    shared: Keys  # a change would change finished measurements
    lists: dict[str, list[Any]]  # more values only add points

    @property
    def keys(self) -> set[str]:
        """With those of a panel also under their names at the top level."""
        keys = {*self.shared, *self.lists}
        return keys | {key.split(".", 2)[2] for key in keys if key.startswith("panels.")}


def _own_keys(config: Config, sweep: Keys) -> Identity:
    shared: Keys = flatten({"fingerprints": config.own.fingerprints})
    lists: dict[str, list[Any]] = {"corruptions": config.own.corruptions} if config.own.corruptions else {}
    for name, entry in config.own.entries().items():
        if name in (*(sweep["methods"] or ()), *config.own.corruptions):
            shared[f"custom.{name}"] = entry.recipe, entry.parameter, entry.values if entry.is_tuned else None
            lists[f"custom.{name}.{SWEEP}"] = entry.levels
    if Frozen.name in (sweep["features"] or ()):
        shared["network"] = config.own.network
    if Pretrained.name in (sweep["features"] or ()):
        shared["pretrained.image_size"] = config.own.pretrained.image_size  # its name acts through the fingerprint
    return Identity(shared, lists)


def _list_keys(config: Config, sweep: Keys) -> list[str]:
    methods = [method for method in sweep["methods"] or () if method != "none"]
    keys = ["methods", "features", "loss", "formulation", "ridge", "samples_per_dim", "test_std"]
    keys += [level_key(method) for method in methods if method not in config.own.custom]
    keys += [key for name in sweep["features"] or () for key in FEATURE_MAPS[name].settings]
    keys.append("num_features" if sweep["num_features"] else "features_per_sample")
    if methods and sweep["formulation"] != ["limiting"]:
        keys.append("copies")
    return keys


def _selection_keys(config: Config, folds: int | None) -> Keys:
    tuning = config.training.tuning
    found: Keys = {}
    for sweep in config.grid.sweeps().values():
        values = (sweep[key] or () for key in ("features", "bias_std", "loss", "methods"))
        for setup in itertools.starmap(Setup, itertools.product(*values)):
            tuned, is_custom = ["ridge"] if TUNED in (sweep["ridge"] or ()) else [], setup.method in config.own.custom
            tunes_level = setup.method != "none" and TUNED in (config.levels(sweep, setup.method) or ())
            if tunes_level and not is_custom:
                tuned.append(AUGMENTATIONS[setup.method].level_name)
            setup = setup._replace(has_own_code=is_custom or bool(config.own.corruptions))
            validated = config.teacher is None or ((tuned or tunes_level) and not theory_tunes(config, setup))
            if tuned or validated:
                found["metric"] = config.training.metric
            if validated:
                found |= {f"tuning.{name}": getattr(tuning, name) for name in tuned}
                found |= {"tuning.folds": folds or tuning.folds, "tuning.dtype": tuning.dtype}
                if "ridge" in tuned and len(tuned) > 1:
                    found["tuning.patience"] = tuning.patience
                if "ridge" in tuned:
                    found["tuning.extend_ridge"] = tuning.extend_ridge
                if found["tuning.folds"] is None:
                    found["tuning.leave_one_out"] = tuning.leave_one_out
    return found


def _largest_sizes(config: Config) -> Keys:
    found: Keys = {}
    for sweep in config.grid.sweeps().values():
        key = f"{_LARGEST} at input_dim={sweep['input_dim']}"
        found[key] = max([found.get(key, 0), *(sweep["samples_per_dim"] or ())])
    return found


def identity(config: Config, digest: str | None, folds: int | None = None) -> Identity:
    """``folds`` are those that the run uses, which can depend on its data and on its own code."""
    kind, keys = config.source_kind, flatten(config.tree())
    wanted = {"data.name", "seed", "dtype", "solver", "equivalence", *kind.keys}
    wanted -= {
        "data.path",
        "data.test_path",
        "data.group",
        "data.time",
        "data.text",
        "data.image_size",
    }  # in the digest
    wanted -= {"input_dim", "samples_per_dim", "formulation", "panels"}  # in the sweeps
    wanted.discard("baselines")  # they can be added to finished trials
    if config.training.solver == "sgd":
        wanted.add("sgd")
    shared = {key: value for key, value in keys.items() if key in wanted or key.partition(".")[0] in wanted}
    shared |= {CONTENTS: digest} | _selection_keys(config, folds)
    if not kind.nests_samples(config.source):
        shared |= _largest_sizes(config)
    lists: dict[str, list[Any]] = {}
    for panel, sweep in config.grid.sweeps().items():
        prefix = f"panels.{panel}." if panel else ""
        shared[f"{prefix}input_dim"] = sweep["input_dim"]
        lists |= {prefix + key: sweep[key] for key in _list_keys(config, sweep) if sweep[key] is not None}
        own = _own_keys(config, sweep)
        shared, lists = shared | own.shared, lists | own.lists
        if not (sweep["num_features"] or sweep["features_per_sample"]):
            lists[f"{prefix}num_features"] = [kind.default_width]
    return Identity(shared, lists)


def keys_without_effect(config: Config, given: Iterable[str]) -> list[str]:
    """Those of the ``given`` keys that are for a method, a feature map, a solver or data that the run does not have."""
    features = {name for sweep in config.grid.sweeps().values() for name in sweep["features"] or ()}
    effective = identity(config, None).keys | {*Schedule.model_fields, *Reporting.model_fields, "x_axis", "copies"}
    effective |= {"baselines", "curve_trials", "metric", "tuning.leave_one_out", "tuning.patience"}
    if all(issubclass(FEATURE_MAPS[name], Fixed) for name in features):
        effective -= {"num_features", "features_per_sample"}
    if config.teacher is None:
        effective -= {"maps", "copies_margin"}
    checked_elsewhere = ("data.", "pretrained.", "network.", "custom.")
    return [key for key in given if key not in effective and not key.startswith(checked_elsewhere)]


class Work(NamedTuple):
    """A configuration on particular data."""

    config: Config
    digest: str | None
    folds: int | None


def conflict(old: Work, new: Work, *, may_shrink: bool = False) -> str | None:
    """Why ``new`` cannot keep the measurements of ``old``; ``None`` if it can."""
    before, after = identity(*old), identity(*new)
    was, now = before.shared | before.lists, after.shared | after.lists
    changed = [key for key, value in before.shared.items() if after.shared.get(key, value) != value]
    shrunk = [key for key, values in before.lists.items() if not set(values) <= set(after.lists.get(key, ()))]
    if old.config.schedule.trials == 0:
        changed = [key for key in changed if not key.startswith(_ONLY_FOR_TRIALS)]
    if may_shrink:
        shrunk = []
    elif "methods" in shrunk:  # the keys of a method that is gone follow from that
        shrunk = [key for key in shrunk if key in now]
    if "data.name" in changed:
        changed, shrunk = ["data.name"], []
    elif CONTENTS in changed:  # name the keys that may be behind it
        old_keys, new_keys = (flatten({"data": work.config.source.data.model_dump()}) for work in (old, new))
        changed += [key for key in old_keys if old_keys[key] != new_keys[key]]
        was, now = was | old_keys, now | new_keys
    if not changed and not shrunk:
        return None
    keys = sorted({*changed, *shrunk})
    changes = "; ".join(f"{key} was {was[key]!s:.60}, is now {now.get(key)!s:.60}" for key in keys)
    reasons = [next((text for start, text in _REASONS.items() if key.startswith(start)), None) for key in changed]
    if not changed:
        reasons.append("A list can gain values, but not lose any: give the old values along with the new")
    return ". ".join([f"a different run ({changes})", *dict.fromkeys(filter(None, reasons))])
