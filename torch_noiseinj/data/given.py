"""The sources whose samples were given, in files or in memory. They differ only in how they load their data set."""

from typing import ClassVar

import numpy as np
import torch

from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.dataset import Dataset, Preprocessing
from torch_noiseinj.data.loading import load_arrays, load_bundled_table, load_table
from torch_noiseinj.data.source import AllRows, Size, Split, register
from torch_noiseinj.data.splits import OwnTest, Partitioned
from torch_noiseinj.data.target import class_numbers


class Given(Partitioned):
    """Base class. A subclass sets ``name`` and defines ``load``."""

    keys: ClassVar[tuple[str, ...]] = (*Partitioned.keys, "data.group", "data.time")

    def __init__(self, options: SourceOptions, dataset: Dataset | None = None) -> None:
        """A ``dataset`` takes the place of the files that the options would name."""
        super().__init__(options)
        self.dataset = dataset = dataset or self.load(options)
        inputs, (y, classes), test = dataset.inputs, dataset.target, dataset.test
        self.task = "regression" if classes is None else "classification"
        self.class_names = None if classes is None else list(map(str, classes))
        self.inputs, self.form, self.spread = inputs.width, inputs.form, dataset.spread
        self.is_sparse, self.is_wide, self.sources = inputs.is_sparse, inputs.is_wide, dataset.sources
        own_test = test and OwnTest(test.y, inputs.comparable(test.inputs), test.groups, test.in_training_group)
        how_it_is_split = self.plan(inputs.comparable(), y, dataset.units, own_test)
        self.digest = dataset.digest + self.repeats_digest
        self.description = [*dataset.description, *how_it_is_split]

    @staticmethod
    def load(options: SourceOptions) -> Dataset:
        raise NotImplementedError

    def cautions(self) -> list[str]:
        cautions, test = list(self.dataset.cautions), self.dataset.test
        if test is not None and self.class_names and len(present := set(class_numbers(test.y))) == 1:
            label = self.class_names[present.pop()]
            cautions.append(f"every test target is {label}. If that stands for hidden targets, leave the test part out")
        return cautions

    def _learnt_from(self, rows: np.ndarray) -> tuple[Preprocessing, torch.Tensor, torch.Tensor]:
        """The preprocessing that is learnt from those samples, and their x and y."""
        inputs = self.dataset.inputs.take(rows)
        preprocessing = inputs.learn(self.options.data.scaling)
        return preprocessing, preprocessing.encode(inputs), torch.from_numpy(self.dataset.target.y[rows])

    def split(self, seed: int, size: Size) -> Split:
        dataset, (train, test) = self.dataset, self.rows(seed)
        preprocessing, x, y = self._learnt_from(train)
        test_inputs, y_test = (dataset.inputs, dataset.target.y) if dataset.test is None else dataset.test[:2]
        x_test = preprocessing.encode(test_inputs.take(test))
        return Split(x, y, x_test, torch.from_numpy(y_test[test]), **self.relations(train, test))

    def all_rows(self, seed: int) -> AllRows:
        rows = self.final_rows(seed)
        preprocessing, x, y = self._learnt_from(rows)
        return AllRows(x, y, self.dataset.target.classes, preprocessing, self.units_of(rows))


@register
class Table(Given):
    name = "table"
    keys = (*Given.keys, "data.path", "data.test_path", "data.text")
    load = staticmethod(load_table)


class _BundledTable(Given):
    load = staticmethod(load_bundled_table)


@register
class Digits(_BundledTable):
    name = "digits"


@register
class BreastCancer(_BundledTable):
    name = "breast_cancer"


@register
class Diabetes(_BundledTable):
    name = "diabetes"


@register
class Arrays(Given):
    name = "arrays"
    keys = (*Given.keys, "data.path", "data.test_path")
    load = staticmethod(load_arrays)


@register
class Images(Arrays):
    """Samples as (channels, height, width), with pixels in [0, 1]."""

    name = "images"
    keys = (*Arrays.keys, "data.image_size")
