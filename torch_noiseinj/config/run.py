"""The keys that say what a run measures on top, which trials it does, and what it reports."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.key import Effect, Key
from torch_noiseinj.config.types import Count, Index, count_from

_PLACE = Key(effect=Effect.PLACE)
_SCHEDULE = Key(effect=Effect.SCHEDULE)
_REPORTS = Key(effect=Effect.REPORTS)
_MOST_MAP_CELLS = 200  # along each side


class Layout(Model):
    """The keys that a panel can set besides the swept ones. The top level leaves them null for that."""

    input_dim: Annotated[Count | None, Key(effect=Effect.POINTS, changes_samples=True, elsewhere="refused")] = None
    x_axis: Annotated[
        Literal["features_per_sample", "samples_per_dim", "copies", "level", "ridge"] | None, _REPORTS
    ] = None


class Diagnostics(Model):
    """What a trial measures besides the scores."""

    equivalence: Annotated[bool, Key(elsewhere="refused")]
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

    verdict: Annotated[bool, _REPORTS]
    copies_margin: Annotated[Annotated[float, Field(gt=0, allow_inf_nan=False)] | None, _REPORTS]
    maps: Annotated[int, count_from(0), Field(le=_MOST_MAP_CELLS), _REPORTS]
    style: Annotated[Literal["screen", "paper"], _REPORTS]
    objective: Annotated[Literal["test", "estimated"], _REPORTS]

    @model_validator(mode="after")
    def _check_map_size(self) -> Self:
        if self.maps == 1:
            raise ValueError("maps is the number of cells along each side, at least 2; try maps=30")
        return self
