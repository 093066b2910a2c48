"""The samples in a PyTorch ``Dataset`` or ``DataLoader``."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    default_convert,
)

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.modules import seeded
from torch_noiseinj.data.arrays import are_pillow_images
from torch_noiseinj.samples.batches import are_texts

_DEFAULT_COLLATION = (default_collate, default_convert)
_PROBED_EPOCHS = 3  # how often a sampler is run, to see whether it gives the same samples each time
Numbering = dict[str, int]  # the number of each class, by its name


class Items(NamedTuple):
    """All inputs and targets of a PyTorch data set."""

    x: Any
    y: Any
    numbering: Numbering | None  # by which ``y`` counts the classes, if the data set names them


@contextlib.contextmanager
def _generators_restored(*samplers: Any) -> Iterator[None]:
    """Restore the random generators of the ``samplers`` after the block, so that the user's are not advanced."""
    generators = [sampler.generator for sampler in samplers if getattr(sampler, "generator", None) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _sampled_indices(loader: DataLoader) -> list[int]:
    """Return the indices of one epoch of a loader: in the sampler's order, or sorted if it shuffles them.

    A sampler that gives different samples in each epoch raises an error.
    """
    has_batch_sampler = loader.batch_sampler is not None and loader.batch_size is None
    sampler: Any = loader.batch_sampler if has_batch_sampler else loader.sampler
    if type(sampler) is torch.utils.data.BatchSampler:  # its drop_last only evens out the batches
        sampler = sampler.sampler
    with _generators_restored(sampler, getattr(sampler, "sampler", None)), seeded(CPU, 0):
        # A sampler yields single indices or batches of them. Each epoch becomes one flat list.
        epochs = [[int(index) for batch in sampler for index in np.ravel(batch)] for _ in range(_PROBED_EPOCHS)]
    first_epoch, *later_epochs = epochs
    if any(sorted(first_epoch) != sorted(epoch) for epoch in later_epochs):
        raise ValueError(
            f"the DataLoader's {type(sampler).__name__} gives other samples in each epoch, so there is no one data set "
            "to compare on. Pass its dataset, or a Subset of it; for unequal classes, add class_weight='balanced'"
        )
    return first_epoch if all(epoch == first_epoch for epoch in later_epochs) else sorted(first_epoch)


def _origins(dataset: Any, indices: Sequence[int]) -> list[Any]:
    """Return for each index the innermost data set that holds its sample, through any subsets and concatenations."""
    if isinstance(dataset, Subset):
        return _origins(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if isinstance(dataset, ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        parts = np.searchsorted(dataset.cumulative_sizes, indices, side="right")  # which data set each index is in
        return [
            _origins(dataset.datasets[part], [index - starts[part]])[0]
            for part, index in zip(parts, indices, strict=True)
        ]
    return [dataset] * len(indices)


def _numbering_of(dataset: Any) -> Numbering | None:
    """Return the number that a data set such as ImageFolder gives each class name, or ``None`` if it names none."""
    if isinstance(numbering := getattr(dataset, "class_to_idx", None), dict):
        return numbering
    classes = getattr(dataset, "classes", [])
    return {name: number for number, name in enumerate(classes)} if are_texts(classes) else None


def _renumbered(y: np.ndarray, origins: list[Any], common: Numbering | None) -> tuple[np.ndarray, Numbering | None]:
    """Translate labels from data sets that number their classes differently into one numbering, and return both.

    A numbering maps class names to numbers, as ``class_to_idx`` does. ``origins`` has the data set that each label in
    ``y`` came from. The shared numbering starts as ``common``, or else as that of the first data set, and each new
    class name gets the next free number. If some data set does not name its classes, the labels are returned as they
    are, with ``None``.
    """
    rows_by_dataset = group_by(range(len(origins)), lambda row: id(origins[row])).values()
    numberings = [_numbering_of(origins[rows[0]]) for rows in rows_by_dataset]
    if not origins or None in numberings or y.ndim != 1 or y.dtype.kind not in "iuf":
        return y, None
    common, y = dict(common or {}), y.copy()
    for rows, numbering in zip(rows_by_dataset, numberings, strict=True):
        assert numbering is not None
        common = common or dict(numbering)
        for name in numbering:
            common.setdefault(name, max(common.values()) + 1)
        new_numbers = {number: common[name] for name, number in numbering.items()}
        if all(old == new for old, new in new_numbers.items()):
            continue
        if getattr(origins[rows[0]], "target_transform", None) or not np.isin(y[rows], [*new_numbers]).all():
            raise ValueError(
                "the data sets number their classes differently, and their targets are not those numbers. Give them "
                "the same class_to_idx"
            )
        y[rows] = [new_numbers[label] for label in y[rows].tolist()]
    return y, common


def _stacked(items: Sequence[Any]) -> Any:
    """Stack single samples into one tensor or array. Texts and Pillow's images stay a list."""
    if are_texts(items) or are_pillow_images(items):
        return list(items)
    arrays = [item.detach().cpu() if torch.is_tensor(item) else item for item in items]
    if len(shapes := sorted({np.shape(item) for item in arrays})) > 1:
        raise ValueError(f"the samples of a Dataset must have one shape, but there are {shapes[0]} and {shapes[-1]}")
    return torch.stack(arrays) if all(map(torch.is_tensor, arrays)) else np.stack(arrays)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2


def _collated(items: list[Any], loader: DataLoader) -> list[Any]:
    """Pass the items through a loader's own ``collate_fn``, and split its batches into (input, target) pairs again.

    If the batches are not such pairs, the result is ``[None]``, which the caller refuses as it does any item that is no
    pair.
    """
    if loader.batch_sampler is None:  # the loader makes no batches
        return [loader.collate_fn(item) for item in items]
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", len(items))
    batches = [loader.collate_fn(items[start : start + size]) for start in range(0, len(items), size)]
    if not all(map(_is_pair, batches)):
        return [None]
    return [pair for inputs, targets in batches for pair in zip(inputs, targets, strict=True)]


def _read_items(source: Dataset | DataLoader) -> tuple[list[Any], list[Any]]:
    """Return all items of a data set or a loader, and for each the innermost data set that holds it.

    A loader's sampler and ``collate_fn`` are honoured. A random transform in the data set is drawn once.
    """
    loader, dataset = (source, source.dataset) if isinstance(source, DataLoader) else (None, source)
    indices: Sequence[int] = []
    with seeded(CPU, 0):
        if isinstance(dataset, IterableDataset):
            items = list(dataset)
        else:
            indices = range(len(dataset)) if loader is None else _sampled_indices(loader)  # type: ignore[arg-type]
            items = [dataset[index] for index in indices]
        if items and loader is not None and loader.collate_fn not in _DEFAULT_COLLATION:
            items = _collated(items, loader)
    return items, _origins(dataset, indices)


def inputs_of_dataset(source: Dataset | DataLoader) -> Any:
    """Return all inputs of a data set or a loader as one batch, without any targets that come with them."""
    if not (items := _read_items(source)[0]):
        raise ValueError("the Dataset is empty")
    return _stacked([item[0] if isinstance(item, tuple | list) else item for item in items])


def items_of(source: Dataset | DataLoader, numbering: Numbering | None = None) -> Items:
    """Return all inputs and targets of a data set or a loader that gives (input, target) pairs.

    For a test part, pass the training part's ``numbering``, so that classes with the same name get the same number.
    """
    items, origins = _read_items(source)
    if not items or not all(map(_is_pair, items)):
        raise ValueError("a Dataset must give pairs of an input and its target")
    x, y = _stacked([x for x, _ in items]), _stacked([y for _, y in items])
    y, numbering = _renumbered(np.asarray(y), origins, numbering)
    return Items(x, y, numbering)
