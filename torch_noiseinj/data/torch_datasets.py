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
from torch_noiseinj._util.modules import seeded
from torch_noiseinj.data.arrays import are_pillow_images
from torch_noiseinj.samples.batches import are_texts

_DEFAULT_COLLATION = (default_collate, default_convert)
Numbering = dict[str, int]  # of classes, by their names


class Items(NamedTuple):
    x: Any
    y: Any
    numbering: Numbering | None  # by which ``y`` counts the classes, if the data set names them


@contextlib.contextmanager
def _generators_restored(*samplers: Any) -> Iterator[None]:
    """A sampler may have a generator of its own, which must be left as it was."""
    generators = [each.generator for each in samplers if getattr(each, "generator", None) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _sampled_indices(loader: DataLoader) -> list[int]:
    """The samples of one epoch. Their order is the sampler's, unless it shuffles them."""
    is_custom = loader.batch_sampler is not None and loader.batch_size is None
    sampler: Any = loader.batch_sampler if is_custom else loader.sampler
    if type(sampler) is torch.utils.data.BatchSampler:  # its drop_last only evens out the batches
        sampler = sampler.sampler
    with _generators_restored(sampler, getattr(sampler, "sampler", None)), seeded(CPU, 0):
        first, *others = ([int(i) for item in sampler for i in np.ravel(item)] for _ in range(3))
    if any(sorted(first) != sorted(other) for other in others):
        raise ValueError(
            f"the DataLoader's {type(sampler).__name__} gives other samples in each epoch, so there is no one data set "
            "to compare on. Pass its dataset, or a Subset of it; for unequal classes, add class_weight='balanced'"
        )
    return first if all(other == first for other in others) else sorted(first)


def _origins(dataset: Any, indices: Sequence[int]) -> list[Any]:
    """For each index, the innermost data set that holds its sample."""
    if isinstance(dataset, Subset):
        return _origins(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if isinstance(dataset, ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        parts = np.searchsorted(dataset.cumulative_sizes, indices, "right")
        return [_origins(dataset.datasets[p], [i - starts[p]])[0] for p, i in zip(parts, indices, strict=True)]
    return [dataset] * len(indices)


def _numbering_of(dataset: Any) -> Numbering | None:
    """A data set such as ImageFolder numbers the classes that it has, so two of them may disagree."""
    if isinstance(numbering := getattr(dataset, "class_to_idx", None), dict):
        return numbering
    classes = getattr(dataset, "classes", [])
    return {name: number for number, name in enumerate(classes)} if are_texts(classes) else None


def _renumbered(y: np.ndarray, origins: list[Any], common: Numbering | None) -> tuple[np.ndarray, Numbering | None]:
    """The labels by one numbering of the classes: ``common`` if there is one, extended by any new names."""
    numberings = {id(origin): _numbering_of(origin) for origin in {id(each): each for each in origins}.values()}
    if not origins or None in numberings.values() or y.ndim != 1 or y.dtype.kind not in "iuf":
        return y, None
    common, y, origin_ids = dict(common or {}), y.copy(), np.array([id(origin) for origin in origins])
    for origin_id, numbering in numberings.items():
        assert numbering is not None
        common = common or dict(numbering)
        for name in numbering:
            common.setdefault(name, max(common.values()) + 1)
        new_numbers, rows = {number: common[name] for name, number in numbering.items()}, origin_ids == origin_id
        if all(old == new for old, new in new_numbers.items()):
            continue
        if getattr(origins[rows.argmax()], "target_transform", None) or not np.isin(y[rows], [*new_numbers]).all():
            raise ValueError(
                "the data sets number their classes differently, and their targets are not those numbers. Give them "
                "the same class_to_idx"
            )
        y[rows] = [new_numbers[label] for label in y[rows].tolist()]
    return y, common


def _stacked(items: Sequence[Any]) -> Any:
    if are_texts(items) or are_pillow_images(items):
        return list(items)
    arrays = [each.detach().cpu() if torch.is_tensor(each) else each for each in items]
    if len(shapes := sorted({np.shape(each) for each in arrays})) > 1:
        raise ValueError(f"the samples of a Dataset must have one shape, but there are {shapes[0]} and {shapes[-1]}")
    return torch.stack(arrays) if all(map(torch.is_tensor, arrays)) else np.stack(arrays)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2


def _collated(items: list[Any], loader: DataLoader) -> list[Any]:
    """The pairs that a loader's own ``collate_fn`` makes of the items."""
    if loader.batch_sampler is None:
        return [loader.collate_fn(item) for item in items]
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", len(items))
    batches = [loader.collate_fn(items[start : start + size]) for start in range(0, len(items), size)]
    return [pair for batch in batches for pair in (zip(*batch, strict=True) if _is_pair(batch) else [None])]


def _read(source: Dataset | DataLoader) -> tuple[list[Any], list[Any]]:
    """All items, and for each the innermost data set that holds it.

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
    """All inputs, whether or not they come with targets."""
    if not (items := _read(source)[0]):
        raise ValueError("the Dataset is empty")
    return _stacked([item[0] if isinstance(item, tuple | list) else item for item in items])


def items_of(source: Dataset | DataLoader, numbering: Numbering | None = None) -> Items:
    """All inputs and targets. Classes with names are numbered by ``numbering``, which is the training part's."""
    items, origins = _read(source)
    if not items or not all(map(_is_pair, items)):
        raise ValueError("a Dataset must give pairs of an input and its target")
    x, y = (_stacked(part) for part in zip(*items, strict=True))
    return Items(x, *_renumbered(np.asarray(y), origins, numbering))
