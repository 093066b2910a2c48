"""The keys that say where the samples come from, and how they are read and split."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.key import Effect, Key, declarations
from torch_noiseinj.config.types import Count, NameList

_COLUMNS = "tables and dense matrices"
_TEXT_FILES = "delimited text files"
_FILES = "data that is read from files"
_IMAGE_FILES = "image files"


def _reading(**traits: Any) -> Key:
    """A key that acts through the samples that are read."""
    return Key(effect=Effect.CONTENTS, changes_samples=True, **traits)


def _encoding(**traits: Any) -> Key:
    """A key that changes the inputs of the samples, but not which samples a trial has."""
    return Key(effect=Effect.CONTENTS, **traits)


class FileOptions(BaseModel):
    """How a file spells its cells. A run has these as ``data.*`` keys, and ``predict`` as options."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    delimiter: Annotated[str | None, _reading(only_for=_TEXT_FILES, text="other")] = None
    decimal: Annotated[Literal["point", "comma", ".", ","] | None, _reading(only_for=_COLUMNS, text="other")] = None
    encoding: Annotated[str, _reading(only_for="text files")] = default_of("data.encoding")
    header: Annotated[bool | None, _reading(only_for=f"{_TEXT_FILES} and spreadsheets")] = None
    sheet: Annotated[str | None, _reading(only_for="spreadsheets", text="name")] = None
    date_order: Annotated[Literal["day_first", "month_first"] | None, _reading(only_for=_COLUMNS)] = None
    multiline: Annotated[bool | None, _reading(only_for=_TEXT_FILES)] = None

    @property
    def decimal_mark(self) -> str | None:
        """The character that ``decimal`` stands for, or ``None`` if the user has not chosen one."""
        return {"point": ".", "comma": ","}.get(self.decimal or "", self.decimal)


class DataOptions(FileOptions):
    """The group ``data``."""

    name: Annotated[str, Key(changes_samples=True)]
    path: Annotated[str | None, _reading(only_for=_FILES, elsewhere="refused", text="path")]
    target: Annotated[str | None, _reading(only_for=_FILES, text="name")]
    labels: Annotated[str | None, _reading(only_for=_IMAGE_FILES, text="path")]
    task: Annotated[Literal["auto", "classification", "regression"], _reading()]
    drop: Annotated[NameList, _encoding(only_for=_COLUMNS, text="list")]
    categorical: Annotated[NameList, _encoding(only_for=_COLUMNS, text="list")]
    numeric: Annotated[NameList, _encoding(only_for=_COLUMNS, text="list")]
    missing: Annotated[Literal["impute", "error", "drop"], _reading()]
    missing_values: Annotated[NameList, _reading(only_for=_COLUMNS, text="list")]
    scaling: Annotated[Literal["each", "shared", "center", "none"] | None, Key(elsewhere="ignored")]
    test_fraction: Annotated[
        float,
        Field(gt=0, lt=1),
        Key(changes_samples=True, elsewhere="ignored", only_for="given samples without a test part of their own"),
    ]
    test_path: Annotated[str | None, _reading(only_for=_FILES, elsewhere="refused", text="path")]
    stratify: Annotated[bool, _reading()]
    split: Annotated[Literal["auto", "random", "ordered"], _reading()]
    repeats: Annotated[Literal["auto", "same_inputs", "independent"], _reading()]
    group: Annotated[str | None, _reading(only_for=_COLUMNS, elsewhere="refused", text="name")]
    time: Annotated[str | None, _reading(only_for=_COLUMNS, elsewhere="refused", text="name")]
    text: Annotated[NameList, _encoding(only_for="tables", elsewhere="refused", text="list")]
    max_rows: Annotated[int | None, Field(gt=0), Key(changes_samples=True, elsewhere="refused")]
    max_test_rows: Annotated[int | None, Field(gt=1), Key(changes_samples=True, elsewhere="refused")]
    image_size: Annotated[int | None, Field(gt=0), _encoding(only_for=_IMAGE_FILES, elsewhere="refused")]

    def is_set(self, key: str) -> bool:
        """Whether ``data.KEY`` has another value than its default."""
        return getattr(self, key) != default_of(f"data.{key}")

    def refuse_unused(self, used: Collection[str], data: str) -> None:
        """Raise if the user has set a key that is not among those ``used`` to read this kind of ``data``."""
        for name, key in declarations(DataOptions).items():
            if key.only_for and name not in used and self.is_set(name):
                raise ValueError(
                    f"data.{name} is for {key.only_for}, so it would have no effect on {data}; leave it out"
                )


# The keys that say what the columns of a table or of a matrix are.
COLUMN_KEYS = tuple(name for name, key in declarations(DataOptions).items() if key.only_for == _COLUMNS)


class TeacherOptions(Model):
    """The keys that say which function gives the labels. The points declare the noise on those labels."""

    name: Annotated[str, Key(changes_samples=True, elsewhere="refused")]
    function: Annotated[str | None, Key(changes_samples=True, elsewhere="refused")]  # a dotted name


class SourceOptions(Model):
    """All that a data source reads."""

    data: DataOptions
    teacher: TeacherOptions
    test_samples: Annotated[Count, Key(changes_samples=True, elsewhere="ignored")]
    # How texts and bytes are read depends on the features. The points declare this key, and the grid stores it.
    features: NameList = Field(exclude=True)

    def with_default_scaling(self, scaling: str | None) -> Self:
        """Return these options with that ``data.scaling``, unless the user has chosen one."""
        data = self.data.model_copy(update={"scaling": self.data.scaling or scaling})
        return self.model_copy(update={"data": data})
