"""The keys that say what a run measures on top, which trials it does, and what it reports."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.key import Effect, Key
from torch_noiseinj.config.points import AXIS_FIELDS, SWEPT_KEYS, field_of, key_of
from torch_noiseinj.config.types import Count, Index, count_from

_PLACE = Key(effect=Effect.PLACE)
_SCHEDULE = Key(effect=Effect.SCHEDULE)
_REPORTS = Key(effect=Effect.REPORTS)
_MOST_MAP_CELLS = 200  # along each side
_USUAL_MAP_CELLS = 15  # for map_axes without maps
_BOTH_WIDTHS = ["num_features", "features_per_sample"]


def _x_axis(key: Any) -> str:
    """Check the key ``x_axis``, and return the field of a point that it names."""
    if field_of(key) not in AXIS_FIELDS:
        check_choice("x_axis", key, [key_of(field) for field in AXIS_FIELDS])
    return field_of(key)


def _map_axes(keys: Any) -> list[str]:
    """Check the key ``map_axes``, and return the two fields of a point that it names."""
    fields = [field_of(key) for key in keys] if isinstance(keys, list) else []
    if len(fields) != 2 or fields[0] == fields[1] or fields in (_BOTH_WIDTHS, _BOTH_WIDTHS[::-1]):
        raise ValueError(f"map_axes needs two independent keys, as in 'map_axes=[inputs.spread,copies]', got {keys}")
    possible = [name for name, key in SWEPT_KEYS.items() if key.span]
    for key, field in zip(keys, fields, strict=True):
        if field not in possible:  # refuse it, and list the keys that can be axes
            check_choice("map_axes", key, [key_of(name) for name in possible])
    return fields


class Layout(Model):
    """The keys that a panel can set besides the swept ones. The top level leaves them null for that."""

    input_dim: Annotated[Count | None, Key(effect=Effect.POINTS, changes_samples=True, elsewhere="refused")] = None
    x_axis: Annotated[Annotated[str, BeforeValidator(_x_axis)] | None, _REPORTS] = None


class Diagnostics(Model):
    """What a trial measures besides the scores."""

    equivalence: Annotated[bool, Key(elsewhere="refused")]
    bias_variance: Annotated[bool, Key(effect=Effect.EXTRAS, elsewhere="refused")]
    learning_curves: Annotated[bool, Key(elsewhere="ignored")]
    curve_trials: Annotated[Count | None, Key(effect=Effect.EXTRAS)]
    baselines: Annotated[bool, Key(effect=Effect.EXTRAS, elsewhere="ignored")]


class Schedule(Model):
    """Which trials are done, and where."""

    trials: Annotated[Index, _SCHEDULE]
    seed: Annotated[Index, Key()]
    device: Annotated[str, _SCHEDULE]
    out: Annotated[Annotated[str, BeforeValidator(str)] | None, Key(effect=Effect.PLACE, text="path")]
    shards: Annotated[Count, _PLACE]
    shard: Annotated[Index, _PLACE]

    @model_validator(mode="after")
    def _check_shard(self) -> Self:
        if self.shard >= self.shards:
            raise ValueError(f"shard={self.shard} must be below shards={self.shards}, because shards count from 0")
        return self


class Reporting(Model):
    """Which reports are made, and how they look."""

    name: Annotated[Annotated[str, BeforeValidator(str)] | None, Key(effect=Effect.REPORTS, text="name")]
    verdict: Annotated[bool, _REPORTS]
    copies_margin: Annotated[Annotated[float, Field(gt=0, allow_inf_nan=False)] | None, _REPORTS]
    maps: Annotated[Annotated[int, count_from(0), Field(le=_MOST_MAP_CELLS)] | None, _REPORTS]
    map_axes: Annotated[
        Annotated[list[str], BeforeValidator(_map_axes)] | None, Key(effect=Effect.REPORTS, elsewhere="refused")
    ]
    style: Annotated[Literal["screen", "paper"], _REPORTS]
    objective: Annotated[Literal["test", "estimated"], _REPORTS]
    recommend: Annotated[Literal["likely", "best"], _REPORTS]

    @model_validator(mode="after")
    def _check_map_size(self) -> Self:
        if self.maps == 1:
            raise ValueError("maps is the number of cells along each side, at least 2; try maps=30")
        return self

    @property
    def map_cells(self) -> int:
        """The number of cells along each side of the maps. Naming their axes is enough to ask for them."""
        if self.maps is not None:
            return self.maps
        return _USUAL_MAP_CELLS if self.map_axes else 0
