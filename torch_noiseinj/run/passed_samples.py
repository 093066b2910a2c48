"""From the samples that a caller passes to ``compare`` to a data source, with the default keys that suit them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.trees import merged
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.data.arrays import SparseInputs, are_pillow_images, is_dense_matrix, kind_of, sample_shape
from torch_noiseinj.data.given import Arrays, Images, Table
from torch_noiseinj.data.loading import load_arrays, load_table
from torch_noiseinj.data.sample_files import Labelled, Samples
from torch_noiseinj.data.source import Source
from torch_noiseinj.data.torch_datasets import items_of
from torch_noiseinj.features.network import Network
from torch_noiseinj.samples.batches import are_byte_images, are_texts, is_image

Keys = dict[str, Any]
MakeSource = Callable[[SourceOptions], Source]

_TEXT = "text"  # the column that a list of texts becomes, for bags of words
_GROUP = "(group)"  # the column that ``groups`` becomes in a data frame


def _on_cpu(values: Any) -> Any:
    """Return a tensor, or a list of tensors, as one tensor on the CPU. Anything else is returned as it is.

    Each trial moves its own split to the device.
    """
    if isinstance(values, list | tuple) and values and all(map(torch.is_tensor, values)):
        values = torch.stack(values)
    return values.detach().cpu() if torch.is_tensor(values) else values


def passed_samples(x: Any, y: Any, test: Any, groups: Any) -> tuple[Samples, bool]:
    """Return the samples, in whichever way ``compare`` was given them, and whether a Dataset names their classes."""
    class_numbers = None  # the number of each class by its name, if a Dataset has such names
    if isinstance(x, Dataset | DataLoader):
        if y is not None:
            raise ValueError("a Dataset must give pairs of an input and its target, and then takes no y")
        x, y, class_numbers = items_of(x)
    if y is None:
        raise ValueError("compare needs the targets y, or a Dataset that has them")
    are_classes = class_numbers is not None and bool(np.isin(y, list(class_numbers.values())).all())
    if isinstance(test, Dataset | DataLoader):
        items = items_of(test, class_numbers)
        test = items.x, items.y
    elif isinstance(test, pd.DataFrame) and isinstance(y, str):
        test = test, y
    elif test is not None and not (isinstance(test, list | tuple) and len(test) == 2):
        raise ValueError("test must be a pair (x_test, y_test), or a Dataset")
    test_part = None if test is None else Labelled(_on_cpu(test[0]), _on_cpu(test[1]))
    return Samples(Labelled(_on_cpu(x), _on_cpu(y), _on_cpu(groups)), test_part), are_classes


def _frame(part: Labelled, target: str) -> pd.DataFrame:
    """Return one data frame with the inputs, the targets in the column ``target``, and any groups.

    The samples' ``y`` and ``groups`` are either values, or the names of columns that the inputs have already.
    """
    frame = pd.DataFrame({_TEXT: list(part.x)}) if are_texts(part.x) else pd.DataFrame(part.x)
    if not isinstance(part.y, str):
        if target in frame:
            raise ValueError(f"the data frame has the column {target!r} already; give its name as y, or drop it")
        if np.shape(part.y) not in ((len(frame),), (len(frame), 1)):
            raise ValueError(f"y must be a column's name, or one target for each of the {len(frame)} rows")
        frame = frame.assign(**{target: np.ravel(np.asarray(part.y))})
    elif part.y != target:
        frame = frame.rename(columns={part.y: target})
    if part.groups is None or isinstance(part.groups, str):
        return frame
    return frame.assign(**{_GROUP: np.asarray(part.groups)})


def table_source(samples: Samples, data: Keys) -> tuple[Keys, MakeSource]:
    """Return the default keys for a data frame or a list of texts, and a function that reads it as a table.

    ``data`` holds the ``data.*`` keys that the caller has set.
    """
    train, test = samples.train, samples.test
    target = train.y if isinstance(train.y, str) else str(getattr(train.y, "name", None) or "target")
    settled = {"name": Table.name, "target": target}  # the ``data.*`` keys that follow from the arguments
    if train.groups is not None:
        settled["group"] = train.groups if isinstance(train.groups, str) else _GROUP
    for key, value in settled.items():
        if data.get(key, value) != value:
            raise ValueError(f"data.{key} contradicts the other arguments, which make it {value!r}. Leave that key out")
    keys = merged(default_keys(Table.name), {"data": settled})
    if are_texts(train.x):
        keys = merged(keys, {"data": {"text": [_TEXT]}, "methods": list(SparseInputs.default_methods)})  # bags of words
    frames = [_frame(part, target) for part in (train, test) if part is not None]
    return keys, lambda options: Table(options, load_table(options, *frames))


def array_source(samples: Samples, features: str, network: Network | None, name: str | None) -> tuple[Keys, MakeSource]:
    """Return the default keys for arrays, images or a network's texts, and a function that reads the samples.

    ``name`` is the user's ``data.name``, if there is one. Without it the samples count as images if they are Pillow
    images, if they have an image's shape and go to a pretrained encoder, or if they are bytes in such a shape and go to
    no network. Pillow images that are not to be read as images become arrays of their unscaled pixels.
    """
    is_own_network = network is not None and not hasattr(network.function, "reads")  # an encoder says what it reads
    wants_raw_pixels = is_own_network if name is None else name != Images.name
    if wants_raw_pixels and are_pillow_images(samples.train.x):
        samples = samples.with_inputs(lambda x: np.stack(x) if are_pillow_images(x) else x)
    x = samples.train.x
    if name is None:
        is_encoder = features == "pretrained" or (network is not None and not is_own_network)
        are_encoded_images = is_encoder and is_image(sample_shape(x))
        are_images = are_pillow_images(x) or are_encoded_images or (are_byte_images(x) and network is None)
        name = Images.name if are_images else Arrays.name
    check_choice("data", name, (Arrays.name, Images.name))
    source_class = Images if name == Images.name else Arrays
    keys = default_keys(name)
    if methods := kind_of(x).default_methods:
        keys["methods"] = list(methods)
    if is_dense_matrix(x) and features in ("random", "identity"):  # a matrix gets the defaults of a table
        keys["baselines"] = True
    return keys, lambda options: source_class(options, load_arrays(options, samples))
