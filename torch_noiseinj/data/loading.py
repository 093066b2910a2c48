"""From the keys of a run, or from what a caller holds in memory, to a data set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.tensors import real_tensor
from torch_noiseinj.config.data import COLUMN_KEYS, DataOptions, SourceOptions
from torch_noiseinj.data.arrays import MAX_BYTE, ArrayInputs, ArrayReading, are_pillow_images, is_dense_matrix, kind_of
from torch_noiseinj.data.columns.decide import AS_ROW_NUMBERS
from torch_noiseinj.data.counters import needless_counters
from torch_noiseinj.data.dataset import Dataset, HeldOutPart, digest_of, fewest_samples, is_for_network
from torch_noiseinj.data.readers.grids import ReadRequest, cells_of
from torch_noiseinj.data.readers.images import choose_pixel_range, common_shape, read_images, read_new_images
from torch_noiseinj.data.readers.names import errors_about, listed
from torch_noiseinj.data.readers.on_disk import OnDisk
from torch_noiseinj.data.readers.table_files import format_of, read_table
from torch_noiseinj.data.sample_files import Labelled, Samples, in_memory, read_samples
from torch_noiseinj.data.tables import matrix_dataset, table_dataset
from torch_noiseinj.data.target import Target, describe_target, held_out_targets, target_of_array
from torch_noiseinj.features import Frozen
from torch_noiseinj.samples.batches import are_byte_images
from torch_noiseinj.samples.partitions import Units, units_of_groups
from torch_noiseinj.samples.row_order import is_certain_counter
from torch_noiseinj.samples.streamed import a_few

_SPREAD_ROWS = 1000  # the inputs' standard deviation is estimated from this many first samples


def _refuse_unused(data: DataOptions, used: tuple[str, ...], has_test: bool, what: str) -> None:
    """Raise an error if the user set a ``data`` key outside ``used``. ``what`` names the data in the message.

    ``data.test_fraction`` is allowed too, unless the data has a test part of its own. That case has its own message.
    """
    data.refuse_unused((*used, "test_fraction"), what)
    if has_test:
        data.refuse_unused(used, "data with its own test part")


def load_table(options: SourceOptions, frame: pd.DataFrame | None = None, test: Any = None) -> Dataset:
    """Return the data set of the table ``frame``, or without that, of the one in the file ``data.path``.

    The target is among its columns. The test part, if any, is the data frame ``test`` or the file ``data.test_path``.
    """
    data = options.data
    used_keys: tuple[str, ...] = (*COLUMN_KEYS, "text", "target")
    if test is None and data.test_path is not None:
        test = Path(data.test_path).expanduser()
        with errors_about("data.test_path"):
            used_keys = (*used_keys, "test_path", *format_of(test).options)
    if frame is not None:
        _refuse_unused(data, used_keys, test is not None, "a table that is in memory")
        request = ReadRequest(data, known_column=data.target or "target", prefix="data.")
        return table_dataset(cells_of(frame), request, test, options)
    if data.path is None:
        raise ValueError("data=table needs data.path=FILE")
    path = Path(data.path).expanduser()
    file_format = format_of(path)
    _refuse_unused(data, (*used_keys, "path", *file_format.options), test is not None, path.name)
    if (target := data.target or file_format.default_target) is None:
        raise ValueError("data=table needs data.target=COLUMN, the column to predict")
    request = ReadRequest(data, known_column=target, prefix="data.", dropped=len(data.drop))
    return table_dataset(read_table(path, request), request, test, options)


def load_bundled_table(options: SourceOptions) -> Dataset:
    """Return the data set of the table that scikit-learn bundles under the name ``data.name``."""
    from sklearn import datasets  # slow to import

    return load_table(options, getattr(datasets, f"load_{options.data.name}")(as_frame=True).frame)


def _needs_a_table(x: Any, data: DataOptions) -> bool:
    """Return whether a matrix must be read as a table: keys name its columns, or it has missing values or text."""
    if any(map(data.is_set, COLUMN_KEYS)):
        return True
    if isinstance(x, OnDisk):
        return any(_needs_a_table(piece, data) for piece in x.pieces())
    if torch.is_tensor(x):
        return bool(x.isnan().any())
    values = np.asarray(x)
    return values.dtype.kind in "OU" or (values.dtype.kind == "f" and bool(np.isnan(values).any()))


def _with_pixels(samples: Samples, data: DataOptions) -> Samples:
    """Convert samples that are Pillow's images into arrays of pixels, just as image files are read."""
    shape, notes = common_shape(samples.train.x, data.image_size)
    pixels, test = read_images(samples.train.x, shape), samples.test
    if test is not None and are_pillow_images(test.x):
        test = test._replace(x=read_new_images(test.x, shape, pixels.deep_range))
    train = samples.train._replace(x=pixels.values)
    return Samples(train, test, (*samples.notes, *notes), used_keys=("image_size",), deep_range=pixels.deep_range)


def _choose_reading(samples: Samples, options: SourceOptions) -> ArrayReading:
    """Decide whether the samples are read as images, as bytes for the user's own network, or as plain arrays.

    Images with more than 8 bits need a ``deep_range``: the pixel values that become 0 and 1. Image files come with one.
    For an array of integers above 255, it is chosen here.
    """
    x, deep_range = samples.train.x, samples.deep_range
    if options.data.name == "images":
        dtype = str(getattr(x, "dtype", ""))  # as text, to cover both NumPy and torch
        has_wide_integers = "int" in dtype and not dtype.endswith("uint8")
        if deep_range is None and has_wide_integers and len(x):
            low, high, *_ = x.extremes() if isinstance(x, OnDisk) else real_tensor("x", x).double().aminmax()
            deep_range = choose_pixel_range(float(low), float(high)) if high > MAX_BYTE else None
        return ArrayReading(kind="images", deep_range=deep_range)
    goes_unscaled_to_own_network = Frozen.name in options.features and options.data.scaling == "none"
    are_bytes = goes_unscaled_to_own_network and are_byte_images(a_few(x, 1) if isinstance(x, OnDisk) else x)
    return ArrayReading(kind="bytes" if are_bytes else "arrays", first_index=samples.first_index)


def _training_inputs(samples: Samples, options: SourceOptions) -> ArrayInputs:
    """Flatten the training samples into rows, and refuse too few of them, or options that do not suit them."""
    inputs = kind_of(samples.train.x).read(samples.train.x, _choose_reading(samples, options))
    inputs.check_options(options)
    if len(inputs.rows) < (fewest := fewest_samples(has_test=samples.test is not None)):
        raise ValueError(f"there are {len(inputs.rows)} samples, but a run needs at least {fewest}")
    # Integers, such as the IDs of tokens, usually reach a network as integers. Once scaled, they must stay floats.
    if options.data.scaling != "none" and not inputs.form.is_continuous:
        return replace(inputs, form=inputs.form._replace(dtype=inputs.rows.dtype))
    return inputs


def _counters(inputs: ArrayInputs, target: Target, units: Units | None, options: SourceOptions) -> list[str]:
    """Return the names of the columns of a matrix that are to be left out because they only count its rows.

    None is left out for a network, which may take IDs as inputs, nor if no other column would remain. A column that may
    or may not be a counter is left out only if a quick model does as well without it.
    """
    if is_for_network(options) or len(inputs.form.shape) != 1:
        return []
    columns = inputs.possible_counters()
    certain = [name for name, values in columns.items() if is_certain_counter(name, values)]
    if len(certain) == inputs.width:
        return []
    doubtful = {name: values for name, values in columns.items() if name not in certain}
    return certain + needless_counters(inputs.without(certain), doubtful, target, units, options.data)


def _with_test_part(test: Labelled, inputs: ArrayInputs, target: Target) -> tuple[ArrayInputs, HeldOutPart]:
    """Read a given test part as the training ``inputs`` were read.

    Return the training inputs too, because they may change: the texts of both parts are padded to one length.
    """
    with errors_about("the test part"):
        test_inputs, shape = kind_of(test.x).read(test.x, inputs.reading), inputs.reading.shape
        if (test_shape := test_inputs.reading.shape) != shape:
            raise ValueError(
                f"its samples have the shape {test_shape or 'text'}, and those for training {shape or 'text'}"
            )
        y = held_out_targets(test.y, len(test_inputs.rows), target)
        inputs, test_inputs = inputs.aligned_with(test_inputs)
    return inputs, HeldOutPart(test_inputs, y)


def _digest(inputs: ArrayInputs, target: Target, units: Units | None, test: HeldOutPart | None, stratify: bool) -> str:
    """Return a short hash of the samples, their targets and units, any test part, and whether splits are stratified."""
    is_unstratified = target.classes is None or not stratify
    heading = repr((inputs.form, target.classes, is_unstratified))
    pieces: list[Any] = [heading, *inputs.contents(), target.y, None if units is None else units.labels]
    if test is not None:
        pieces += [*test.inputs.contents(), test.y, None if test.groups is None else test.groups.labels]
    return digest_of(piece for piece in pieces if piece is not None)


def _summary(inputs: ArrayInputs, x: Any, scaling: str) -> list[str]:
    """Return the sentences that tell the user what the samples ``x`` are, and how they were read as ``inputs``."""
    lines = [inputs.summary(x, "" if scaling == "none" else ", to be standardised (data.scaling)")]
    if inputs.reading.kind == "bytes":
        lines.append("Your own code gets them as bytes. The strength of noise is a share of their range: 0.1 is 25.5.")
    if inputs.reading.deep_range is not None:
        low, high = inputs.reading.deep_range
        lines.append(f"Pixels have more than 8 bits. In all images, {low:g} became 0 and {high:g} became 1.")
    return lines


def _array_dataset(samples: Samples, options: SourceOptions) -> Dataset:
    """Check samples that are arrays, images or texts, and return their data set."""
    data, train, scaling = options.data, samples.train, required("data.scaling", options.data.scaling)
    inputs, notes, test = _training_inputs(samples, options), list(samples.notes), None
    count = len(inputs.rows)
    units = None if train.groups is None else units_of_groups(train.groups, count)
    target = target_of_array(train.y, count, data.task, inputs.numbers, has_test=samples.test is not None)
    if counters := _counters(inputs, target, units, options):
        inputs = inputs.without(counters)
        notes.append(f"Left out, {AS_ROW_NUMBERS}: {listed(counters)}.")
    if samples.test is not None:
        inputs, test = _with_test_part(samples.test, inputs, target)
        if units is not None and (groups := samples.test.groups) is not None:
            test = test._replace(groups=Units.of(groups), in_training_group=np.isin(groups, train.groups))
    span = inputs.span  # the lowest and the highest value; None for text, integers and sparse inputs
    caution = test.inputs.caution_on_scale("the test samples", span) if test and span else None
    return Dataset(
        inputs=inputs,
        target=target,
        units=units,
        test=test,
        sources=pd.Series(range(count), index=None if train.files is None else pd.Index(train.files, name="file")),
        scaling=scaling,
        digest=_digest(inputs, target, units, test, data.stratify),
        description=[*_summary(inputs, train.x, scaling), *describe_target("Target", target, data.task), *notes],
        cautions=[caution] if caution else [],
        spread=float(inputs.examples[:_SPREAD_ROWS].std()) if span and scaling == "none" else 1.0,
        is_read_in_part=isinstance(train.x, OnDisk) and train.x.is_read_in_part,
    )


def load_arrays(options: SourceOptions, samples: Samples | None = None) -> Dataset:
    """Turn arrays or images into a data set. Unless ``samples`` are given, they are read from ``data.path``.

    A dense matrix is treated like a table: the keys that name columns apply to it, and by default each column is
    scaled. Other samples, such as images, texts and sparse matrices, are by default not scaled.
    """
    data, samples = options.data, samples or read_samples(options)
    if are_pillow_images(samples.train.x):
        samples = _with_pixels(samples, data)
    has_test = samples.test is not None
    parts = [part.x for part in (samples.train, samples.test) if part is not None]
    if data.name == "images" or not all(map(is_dense_matrix, parts)):
        _refuse_unused(data, samples.used_keys, has_test, "these samples")
        return _array_dataset(samples, options.with_default_scaling("none"))
    _refuse_unused(data, (*samples.used_keys, *COLUMN_KEYS), has_test, "a matrix")
    options = options.with_default_scaling("none" if is_for_network(options) else "each")
    if any(_needs_a_table(x, data) for x in parts):
        return matrix_dataset(samples.with_inputs(in_memory), options)
    return _array_dataset(samples, options)
