"""Samples that stay on disk: they give the numbers of samples in memory, and only those in use are read."""

import collections
import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import torch_noiseinj as ni
from runs import dataset, noiseinj, run, source_of, table
from torch_noiseinj.data.readers import images
from torch_noiseinj.features import Identity
from torch_noiseinj.fit import sizes
from torch_noiseinj.fit.rows.design import design_of
from torch_noiseinj.samples import streamed

RNG = np.random.default_rng(0)
LABELS = np.arange(80) % 2
PIXELS = (RNG.integers(0, 200, (80, 6, 6, 3)) + 40 * LABELS[:, None, None, None]).astype(np.uint8)
QUICK = ["trials=2", "copies=2", "tuning.std=[0,0.1]", "tuning.rate=[0,0.3]", "tuning.ridge=[0.01,1]", "device=cpu"]
NETWORK = ["features=network", "network._target_=streamed_mine.network"]
NUMBERS = ["test_error", "train_error", "test_error_estimated", "test_auc", "level", "ridge"]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3, 2), torch.nn.Tanh(), torch.nn.Flatten())


def folder(pixels=PIXELS, labels=LABELS, name="photos"):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Path(name, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"{name}/{label}/{number:03}.png")
    return "data=images", f"data.path={name}"


def npy(x, y=LABELS, kind="arrays"):
    np.save("x.npy", x)
    np.save("y.npy", y)
    return f"data={kind}", "data.path=x.npy"


@pytest.fixture
def stream(monkeypatch):
    """Call it to make all samples count as too large to hold."""
    return lambda: monkeypatch.setattr(streamed, "MOST_HELD_BYTES", 0)


@pytest.fixture
def decoded(monkeypatch):
    """How often each file was decoded."""
    counts, as_bytes = collections.Counter(), images._as_bytes

    def counted(image, shape):
        counts[Path(image.fp.name).name] += 1
        return as_bytes(image, shape)

    monkeypatch.setattr(images, "_as_bytes", counted)
    return counts


@pytest.mark.parametrize(
    ("data", "keys"),
    [
        (folder, [*NETWORK, "methods=[none,flip,noise,inverted_dropout]", "test_std=[0,0.2]", "test_copies=[0,2]"]),
        (folder, ["num_features=9", "methods=[dropout,noise_dropout]", "tuning.folds=3", "data.scaling=shared"]),
        (folder, [*NETWORK, "methods=[noise]", "train_features=true", "trainer.steps=4", "trainer.weight_decay=[0]"]),
        (lambda: npy(PIXELS.astype(np.float32), kind="images"), ["num_features=9", "loss=logistic", "methods=[shift]"]),
        (lambda: npy(PIXELS.astype(np.int32) * 16, kind="images"), ["num_features=9", "methods=[noise]", "copies=inf"]),
        (
            lambda: npy(np.column_stack([np.arange(80), PIXELS.reshape(80, -1)[:, :9] / 7])),
            ["features=identity", "methods=[noise]", "data.scaling=each", "baselines=true", "test_copies=inf"],
        ),
    ],
)
@pytest.mark.slow
def test_streamed_samples_give_the_numbers_of_samples_in_memory(stream, monkeypatch, data, keys):
    monkeypatch.setattr(sizes, "_BLOCK_INPUTS", 2000)  # so that the samples make several blocks
    Path("streamed_mine.py").write_text(f"import torch\n{inspect.getsource(network)}")
    command = *data(), *QUICK, *keys
    held = run(*command, out="held")
    stream()
    found = run(*command)
    assert not source_of().design_kind.holds_samples
    pd.testing.assert_frame_equal(found[NUMBERS], held[NUMBERS], rtol=1e-4)
    new = data()[1].partition("=")[2]
    models = [ni.load_model(f"{out}/model.npz", network() if NETWORK[0] in keys else None) for out in ("held", "out")]
    assert np.array_equal(*(model.predict(new) for model in models))


def test_a_second_pass_over_the_same_copies_reads_no_file(stream, decoded):
    stream()
    x = dataset("images", path=folder()[1].partition("=")[2]).inputs
    design = design_of(x.rows, Identity(108), ni.Flip(), form=x.form)
    first = design.materialised(3), design.clean(x.rows)
    reads = decoded.total()
    assert all(map(torch.equal, first, (design.materialised(3), design.clean(x.rows))))
    assert decoded.total() == reads < 3 * len(PIXELS)


def test_with_max_rows_only_the_files_in_use_are_decoded(decoded):
    pixels = RNG.integers(0, 255, (600, 4, 4, 3), np.uint8)
    run(*folder(pixels, np.arange(600) % 2), *QUICK, "data.max_rows=20", "num_features=5", "learning_curves=false")
    assert {Path(name).name for name in table("out/splits.csv").file} <= decoded.keys()
    assert len(decoded) <= 4 * 20 + 16  # two trials, the saved model, a split to try code on, and a look at the range


@pytest.mark.parametrize("keys", [["data.max_rows=100"], []])
@pytest.mark.quick_cases(1)
def test_repeats_on_disk_do_not_leak(stream, keys):
    """Each of 50 images with a random label is there four times, with a little noise."""
    if not keys:
        stream()
    originals = RNG.integers(0, 250, (50, 12, 12, 3))
    pixels = (np.tile(originals, (4, 1, 1, 1)) + RNG.integers(0, 3, (200, 12, 12, 3))).astype(np.uint8)
    noiseinj(
        *folder(pixels, np.tile(RNG.integers(0, 2, 50), 4)),
        *keys,
        *QUICK,
        "methods=[none]",
        "num_features=9",
        "out=out",
    )
    source = source_of()
    original_of = np.array([int(Path(name).stem) % 50 for name in source.dataset.sources.index])
    for seed in range(2):
        train, test = source.rows(seed)
        assert len(test) > 20 and not set(original_of[train]) & set(original_of[test])
        assert source.units_of(train).size == len(set(original_of[train])) < len(train)


def test_a_changed_file_changes_the_data_set_even_if_it_is_not_read():
    folder()
    digests = [dataset("images", path="photos", max_rows=20).digest for _ in range(2)]
    Image.fromarray(PIXELS[3]).save("photos/0/010.png")
    assert digests[0] == digests[1] != dataset("images", path="photos", max_rows=20).digest


def test_nan_in_a_streamed_array_is_refused_with_its_sample(stream):
    x = PIXELS / 255
    x[47, 2, 2, 0] = np.nan
    stream()
    with pytest.raises(SystemExit, match="NaN or infinity, in sample 47"):
        noiseinj(*npy(x), *QUICK)
