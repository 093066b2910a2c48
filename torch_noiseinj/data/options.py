"""The keys that say where the samples come from, and how they are read and split."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from torch_noiseinj.data.readers.options import FileOptions
from torch_noiseinj.schema import Count, Model
from torch_noiseinj.teacher import Teacher

NameList = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

# The keys that say what the columns of a table or of a matrix are.
COLUMN_KEYS = ("drop", "categorical", "numeric", "missing_values", "group", "time", "decimal", "date_order")
_FOR_TEXT_FILES = "delimited text files"
# The keys that only some data has a use for, each with that data.
_USES = {
    **dict.fromkeys(COLUMN_KEYS, "tables and dense matrices"),
    **dict.fromkeys(("delimiter", "multiline"), _FOR_TEXT_FILES),
    "encoding": "text files",
    "header": f"{_FOR_TEXT_FILES} and spreadsheets",
    "sheet": "spreadsheets",
    "text": "tables",
    **dict.fromkeys(("path", "test_path", "target"), "data that is read from files"),
    **dict.fromkeys(("image_size", "labels"), "image files"),
    "test_fraction": "given samples without a test part of their own",
}


class DataOptions(FileOptions):
    """The group ``data``. The defaults are those of stored runs that lack a key; ``conf/`` has those of new runs."""

    name: str
    path: str | None = None
    target: str | None = None
    labels: str | None = None
    task: Literal["auto", "classification", "regression"] = "auto"
    drop: NameList = []
    categorical: NameList = []
    numeric: NameList = []
    missing: Literal["impute", "error", "drop"] = "error"
    missing_values: NameList = []
    scaling: Literal["each", "shared", "center", "none"] = "each"
    test_fraction: float = Field(0.25, gt=0, lt=1)
    test_path: str | None = None
    stratify: bool = False
    split: Literal["auto", "random"] = "random"
    repeats: Literal["auto", "independent"] = "independent"
    group: str | None = None
    time: str | None = None
    text: NameList = []
    max_rows: int | None = Field(None, gt=0)
    max_test_rows: int | None = Field(None, gt=1)
    image_size: int | None = Field(None, gt=0)

    def is_set(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].default

    def refuse_unused(self, used: Collection[str], data: str) -> None:
        """Refuse a key that is set, but is not among those that this ``data`` has ``used``."""
        for key, use in _USES.items():
            if key not in used and self.is_set(key):
                raise ValueError(f"data.{key} is for {use}, so it would have no effect on {data}; leave it out")


class TeacherOptions(Model):
    name: str
    flip_prob: float
    noise_std: float

    def build(self) -> Teacher:
        return Teacher(self.name, flip_prob=self.flip_prob, noise_std=self.noise_std)

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
        self.build()
        return self


class SourceOptions(Model):
    data: DataOptions
    teacher: TeacherOptions
    test_samples: Count
    # How texts and bytes are read depends on the features. The grid checks and stores this key.
    features: NameList = Field(["random"], exclude=True)
