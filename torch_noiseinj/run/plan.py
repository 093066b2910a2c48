"""From a configuration to its points: every combination of the values in its lists, for each panel.

A ``panel`` argument is a dict from each dotted key, such as ``ridge``, to the list of values that one panel of the run
gives it, or to ``None`` if the key is null. ``Fields`` that are yielded are some of the fields of a point, by their
names.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch_noiseinj._util.checks import count_from_ratio, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.declared import is_under
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import CONDITION_KEYS, DATA_KEYS, METHOD_KEYS, MODEL_KEYS, Point, key_of
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.config.types import MAX_POINTS, TUNED
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Identity, feature_settings
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.sampled_theory import SampledTheory, sampled_theory
from torch_noiseinj.run.theory_at import Theory, batching_key
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.store.coverage import theory_tunes

Fields = dict[str, Any]  # some of a point's fields, or a panel's lists of values by their keys


def _values(panel: Fields, key: str) -> Any:
    """Return the values of a key in a panel. It is an error if the key is null."""
    return required(key, panel[key])


def _models(panel: Fields) -> Iterator[Fields]:
    """Yield each combination of the keys that describe the model, such as the features, the activation and the loss.

    A key that only another feature map uses does not multiply the points: ``features=identity`` has no activation.
    """
    for features in _values(panel, "features"):
        unused = feature_settings() - set(FEATURE_MAPS[features].settings)
        # Of the unused keys, one that takes a name, such as ``activation``, becomes None, and a number its default.
        fixed = {key: None if isinstance(default_of(key), str) else default_of(key) for key in unused}
        varied = [key for key in MODEL_KEYS if key != "features" and key not in unused]
        for settings in _combinations(panel, varied):
            yield {"features": features} | fixed | settings


def _combinations(panel: Fields, fields: Sequence[str]) -> Iterator[Fields]:
    """Yield each combination of the values that a panel gives some ``fields`` of a point."""
    values_of_fields = [_values(panel, key_of(name)) for name in fields]
    for values in itertools.product(*values_of_fields):
        yield dict(zip(fields, values, strict=True))


def _conditions(config: Config, panel: Fields) -> Iterator[Fields]:
    """Yield each way in which the test inputs are treated: every strength of test noise, then every corruption."""
    yield from _combinations(panel, CONDITION_KEYS)
    yield from ({"corruption": name} for name in config.user_code.corruptions)


def _custom_fields(config: Config, procedure: Procedure, method: str) -> Fields:
    """Return the fields that only the points of a user's own method have. A built-in method has none.

    ``parameter`` is the argument that serves as the strength, and ``plain_at_zero`` is false if the method has an
    augmentation at strength 0 that still changes the samples.
    """
    if (entry := config.user_code.entries().get(method)) is None:
        return {}
    return {"parameter": entry.parameter or "", "plain_at_zero": procedure.user_objects.custom[method].get(0.0) is None}


def _method_settings(config: Config, panel: Fields, method: str) -> Iterator[Fields]:
    """Yield each combination of ``test_copies`` and of the settings that only this method has, besides its strength.

    Such settings are the layer, and the dropout rate of ``noise_dropout``. ``plain_at_zero`` says whether the method
    equals plain ridge at strength 0, which is so unless it still drops.
    """
    if method == "none":
        yield {"test_copies": 0}
        return
    is_built_in = method not in config.user_code.custom
    own_fields = [name for name, key in METHOD_KEYS.items() if method in key.only_for_methods and is_built_in]
    if "layer" in own_fields and panel["layer"] is None:
        raise ValueError(f"{method} needs the key layer: a name from the network's named_modules(), or a list of them")
    for settings in _combinations(panel, [*own_fields, "test_copies"]):
        if settings.get("distribution") == "gaussian":  # which has a closed form, and needs no mention
            settings["distribution"] = None
        yield settings | {"plain_at_zero": not settings.get("dropout_rate")}


def _treatments(config: Config, procedure: Procedure, panel: Fields) -> Iterator[Fields]:
    """Yield each combination of a method, a formulation, a strength, a number of copies and a ridge."""
    for method, formulation in itertools.product(_values(panel, "methods"), _values(panel, "formulation")):
        levels, copies = [0.0], [1.0]  # those of plain ridge
        if method != "none":
            levels = required(f"the strength of {method}", config.levels(panel, method))
            copies = [math.inf] if formulation == "limiting" else _values(panel, "copies")
        elif formulation == "limiting" and "augmented" in panel["formulation"]:
            continue  # for plain ridge the two formulations are the same, so one point is enough
        ridges, all_settings = _values(panel, "ridge"), _method_settings(config, panel, method)
        for settings, level, count, ridge in itertools.product(all_settings, levels, copies, ridges):
            yield {
                **settings,
                "method": method,
                "formulation": formulation,
                "copies": count,
                "level": None if level == TUNED else level,
                "ridge": None if ridge == TUNED else ridge,
                "level_tuned": level == TUNED,
                "ridge_tuned": ridge == TUNED,
                **_custom_fields(config, procedure, method),
            }


def _sizes(panel: Fields, source: Source, procedure: Procedure, features: str) -> Iterator[Fields]:
    """Yield each combination of a training size and a number of features.

    That number comes from a fixed feature map, else from ``num_features``, else from ``features_per_sample``.
    """
    widths = panel["num_features"]
    if widths is None and panel["features_per_sample"] is None and source.default_width:
        widths = [source.default_width]
    sizes = source.sizes(panel["input_dim"], panel["samples_per_dim"])
    if panel["shots"] and (panel["train_samples"] or source.task != "classification"):
        raise ValueError(
            "shots counts the samples of each class, so it needs a target of classes, and no train_samples"
        )
    limits = [(shots * source.classes, shots) for shots in panel["shots"] or ()]
    limits = limits or [(kept, None) for kept in panel["train_samples"] or [None]]
    for (inputs, samples, samples_per_dim), (kept, shots) in itertools.product(sizes, limits):
        if kept is not None:  # ``train_samples`` keeps only so many of the training samples
            samples, samples_per_dim = kept, kept / inputs
        shared = {"input_dim": inputs, "samples": samples, "samples_per_dim": samples_per_dim}
        shared |= {"train_samples": kept, "shots": shots}
        if (fixed := procedure.fixed_features(features, inputs)) is not None:
            widths = [fixed.width]
        if widths:
            widths_with_ratios = [(width, width / samples) for width in widths]
        else:
            ratios = _values(panel, "features_per_sample")
            counts = [count_from_ratio("features_per_sample", ratio, samples, "features") for ratio in ratios]
            widths_with_ratios = list(zip(counts, ratios, strict=True))
        for width, ratio in widths_with_ratios:
            yield shared | {"num_features": width, "features_per_sample": ratio, "fixed_width": bool(widths)}


def _points(config: Config, source: Source, procedure: Procedure) -> Iterator[Point]:
    """Yield a point for every combination of panel, data, model, test condition, treatment and size, not yet tuned.

    A treatment is what is compared: a method with its strength, its copies and its ridge.
    """
    data_keys = [name for name in DATA_KEYS if is_under(key_of(name), source.keys)]
    # Only the theory needs these, so the points of given data do without.
    built_in_fields = functools.cache(procedure.user_objects.built_in_fields) if procedure.theory else lambda *_: ()
    for panel_name, panel in config.grid.by_panel.items():
        problems = itertools.product(_combinations(panel, data_keys), _models(panel), _conditions(config, panel))
        for data, model, condition in problems:
            # A solver may overrule some keys, as that of trained features does with ``ridge`` and ``copies``.
            for treatment in _treatments(config, procedure, {**panel, **config.solver_of(model).own_settings}):
                for size in _sizes(panel, source, procedure, model["features"]):
                    built_in = built_in_fields(treatment["method"], condition.get("corruption", ""))
                    yield Point(panel=panel_name, **data, **model, **condition, **treatment, **size, built_in=built_in)


def _check_theory(config: Config, theory: Theory | None, sampled: SampledTheory | None, point: Point) -> None:
    """Refuse settings that need the theory, such as ``trials=0``, for a point that the theory does not cover.

    ``trials=0`` needs any prediction at all. Another ``formulation`` and ``equivalence=true`` need the paper's own
    setting too. ``reason`` says why the point falls short, or is ``None``.
    """
    reason = f"data={config.source.data.name} is not Gaussian" if theory is None else theory.why_not_covered(point)
    if config.schedule.trials == 0 and reason:
        why_neither = reason if sampled is None else sampled.why_not_covered(point)
        if why_neither:
            raise ValueError(f"trials=0, the theory alone, does not apply here: {why_neither}")
    if config.schedule.trials == 0 and config.training.metric != ERROR:
        raise ValueError(f"trials=0 gives the theory alone, which does not predict metric={config.training.metric}")
    has_equal_variances = (point.spread, point.power) == (1, 0)
    is_as_in_paper = point.features != Identity.name and has_equal_variances and not point.averages_predictions
    if not reason and (point.method_settings or not is_as_in_paper):
        reason = "it needs the paper's setting: random features, equal variances, one augmentation and test_copies=0"
    if reason and point.formulation != "augmented":
        raise ValueError(f"formulation={point.formulation} does not apply here: {reason}")
    if reason and config.diagnostics.equivalence:
        raise ValueError(f"equivalence=true does not apply here: {reason}")


def _tuned_by_theory(procedure: Procedure, theory: Theory, points: list[Point]) -> list[Point]:
    """Return the points with their ``tuned`` strengths and ridges filled in by the theory.

    Those that the theory cannot tune stay open, for cross-validation in each trial.
    """
    filled_in: dict[Point, Point] = {}
    groups = group_by(points, lambda point: (batching_key(point), point.method, point.level_tuned, point.ridge_tuned))
    for group in groups.values():
        first = group[0]
        if not first.tuned or not theory_tunes(procedure.config, first.setup) or theory.why_not_covered(first):
            continue
        if first.level_tuned and first.has_custom_method:  # an object with a list of strengths
            filled_in |= {point: theory.with_best_of(point, procedure.levels(point)) for point in group}
        else:
            filled_in.update(zip(group, theory.with_best_values(group), strict=True))
    return [filled_in.get(point, point) for point in points]


def make_points(config: Config, source: Source, procedure: Procedure) -> list[Point]:
    """Return all points of a run, tuned by the theory's closed form where that applies."""
    points = list(itertools.islice(_points(config, source, procedure), MAX_POINTS + 1))
    if len(points) > MAX_POINTS:
        raise ValueError(f"the lists and grids multiply to more than the limit of {MAX_POINTS:,} points; shorten some")
    for group in group_by(points, lambda point: point.values((*DATA_KEYS, "train_samples"))).values():
        source.at(group[0].data_settings).check_settings()
    for group in group_by(points, lambda point: (point.setup, point.formulation, point.averages_predictions)).values():
        _check_theory(config, procedure.theory, sampled_theory(source, procedure), group[0])
    return points if procedure.theory is None else _tuned_by_theory(procedure, procedure.theory, points)


def tuned_by_sampled_theory(source: Source, procedure: Procedure, points: list[Point]) -> list[Point]:
    """Return the points with those strengths and ridges filled in that only the sampled theory can tune."""
    sampled = sampled_theory(source, procedure)
    if sampled is None or procedure.metric.name != ERROR:
        return points
    untuned = [point for point in points if None in (point.level, point.ridge) and not sampled.why_not_covered(point)]
    filled_in = sampled.with_best_values(untuned) if untuned else {}
    return [filled_in.get(point, point) for point in points]
