"""From a configuration to its points."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch_noiseinj._util.checks import count_from_ratio, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import CONDITION_KEYS, MODEL_KEYS, Point
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.config.types import MAX_POINTS, TUNED
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, feature_settings
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.tuned import tuned
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.store.coverage import theory_tunes, why_no_theory

Fields = dict[str, Any]


def _values(sweep: Fields, key: str) -> Any:
    return required(key, sweep[key])


def _models(sweep: Fields) -> Iterator[Fields]:
    """Each combination of the MODEL_KEYS. A feature map's points do not vary in the settings of other maps."""
    for features in _values(sweep, "features"):
        unused = feature_settings() - set(FEATURE_MAPS[features].settings)
        fixed = {key: None if isinstance(default_of(key), str) else default_of(key) for key in unused}
        varied = [key for key in MODEL_KEYS if key != "features" and key not in unused]
        for values in itertools.product(*(_values(sweep, key) for key in varied)):
            yield {"features": features} | fixed | dict(zip(varied, values, strict=True))


def _conditions(config: Config, sweep: Fields) -> Iterator[Fields]:
    for values in itertools.product(*(_values(sweep, key) for key in CONDITION_KEYS)):
        yield dict(zip(CONDITION_KEYS, values, strict=True))
    yield from ({"corruption": name} for name in config.user_code.corruptions)


def _custom_fields(config: Config, procedure: Procedure, method: str) -> Fields:
    if (entry := config.user_code.entries().get(method)) is None:
        return {}
    return {"parameter": entry.parameter or "", "plain_at_zero": procedure.own.custom[method].get(0.0) is None}


def _treatments(config: Config, procedure: Procedure, sweep: Fields) -> Iterator[Fields]:
    for method, formulation in itertools.product(_values(sweep, "methods"), _values(sweep, "formulation")):
        levels, copies = [0.0], [1.0]
        if method != "none":
            levels = required(f"the strength of {method}", config.levels(sweep, method))
            copies = [math.inf] if formulation == "limiting" else _values(sweep, "copies")
        elif formulation == "limiting" and "augmented" in sweep["formulation"]:
            continue  # without copies the two are the same
        for level, count, ridge in itertools.product(levels, copies, _values(sweep, "ridge")):
            yield {
                "method": method,
                "formulation": formulation,
                "copies": count,
                "level": None if level == TUNED else level,
                "ridge": None if ridge == TUNED else ridge,
                "level_tuned": level == TUNED,
                "ridge_tuned": ridge == TUNED,
                **_custom_fields(config, procedure, method),
            }


def _sizes(sweep: Fields, source: Source, procedure: Procedure, features: str) -> Iterator[Fields]:
    widths = sweep["num_features"]
    if widths is None and sweep["features_per_sample"] is None and source.default_width:
        widths = [source.default_width]
    for inputs, samples, samples_per_dim in source.sizes(sweep["input_dim"], sweep["samples_per_dim"]):
        shared = {"input_dim": inputs, "samples": samples, "samples_per_dim": samples_per_dim}
        if (fixed := procedure.fixed_features(features, inputs)) is not None:
            widths = [fixed.width]
        if widths:
            pairs = [(width, width / samples) for width in widths]
        else:
            ratios = _values(sweep, "features_per_sample")
            pairs = [(count_from_ratio("features_per_sample", ratio, samples, "features"), ratio) for ratio in ratios]
        for width, ratio in pairs:
            yield shared | {"num_features": width, "features_per_sample": ratio, "fixed_width": bool(widths)}


def _points(config: Config, source: Source, procedure: Procedure) -> Iterator[Point]:
    for panel, sweep in config.grid.by_panel.items():
        for model, condition in itertools.product(_models(sweep), _conditions(config, sweep)):
            for treatment in _treatments(config, procedure, sweep):
                for size in _sizes(sweep, source, procedure, model["features"]):
                    yield Point(panel=panel, **model, **condition, **treatment, **size)


def _check_theory(config: Config, point: Point) -> None:
    """Refuse what rests on the theory where that does not apply."""
    needs = {
        "trials=0, the theory alone,": config.schedule.trials == 0,
        f"formulation={point.formulation}": point.formulation != "augmented",
        "equivalence=true": config.diagnostics.equivalence,
    }
    reason = why_no_theory(point.setup)
    if config.teacher is None:
        reason = f"data={config.source.data.name} is not Gaussian"
    for setting, is_set in needs.items():
        if is_set and reason:
            raise ValueError(f"{setting} does not apply here: {reason}")
    if config.schedule.trials == 0 and config.training.metric != ERROR:
        raise ValueError(f"trials=0 gives the theory alone, which does not predict metric={config.training.metric}")


def _tuned_by_theory(config: Config, points: list[Point]) -> list[Point]:
    """The points that the theory cannot tune stay open, for cross-validation in each trial."""
    teacher, found = config.teacher, {}
    groups = group_by(points, lambda p: (p.setup, p.activation, p.level_tuned, p.ridge_tuned))
    for group in groups.values():
        first = group[0]
        if teacher is not None and first.tuned and theory_tunes(config, first.setup):
            found.update(dict(zip(group, tuned(group, teacher), strict=True)))
    return [found.get(point, point) for point in points]


def make_points(config: Config, source: Source, procedure: Procedure) -> list[Point]:
    points = list(itertools.islice(_points(config, source, procedure), MAX_POINTS + 1))
    if len(points) > MAX_POINTS:
        raise ValueError(f"the lists and grids multiply to more than the limit of {MAX_POINTS:,} points")
    for group in group_by(points, lambda p: (p.setup, p.formulation)).values():
        _check_theory(config, group[0])
    return _tuned_by_theory(config, points)
