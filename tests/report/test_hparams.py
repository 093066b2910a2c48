"""The lines of TensorBoard's HParams tab."""

from pathlib import Path

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from runs import events, hparams


def test_the_clean_and_the_corrupted_error_of_a_method_stay_apart():
    x = np.random.default_rng(0).normal(size=(80, 3))
    keys = {"num_features": 10, "trials": 2, "learning_curves": False, "baselines": False, "out": "out"}
    result = ni.compare(x, x.sum(1), ["none"], corruptions={"squashed": torch.nn.Tanh()}, **keys)
    expected = dict(zip(result.table.corruption.fillna("(clean)"), result.table.test_error, strict=True))
    assert expected["squashed"] > 2 * expected["(clean)"]

    folder = Path("out/tensorboard")
    scalars = [events(path)["."] for path in folder.glob("hparams/*")]
    shown = {
        settings["corruption"]: session["top_setting/test_error"][0][1]
        for settings, session in zip(hparams(folder), scalars, strict=True)
    }
    assert shown == pytest.approx(expected)
