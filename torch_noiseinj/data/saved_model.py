"""A fitted model with its preprocessing, whatever data it was fitted on."""

import dataclasses
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.files import write_atomically
from torch_noiseinj._util.instantiation import instantiate, unnamed_targets
from torch_noiseinj.data.dataset import Preprocessing
from torch_noiseinj.data.model_file import MODEL, Contents, Metadata, from_pickled_fields, pack, unpack
from torch_noiseinj.data.torch_datasets import inputs_of_dataset
from torch_noiseinj.features import FeatureMap, Frozen, Identity, as_layer
from torch_noiseinj.losses import probabilities
from torch_noiseinj.metrics import class_index

_ENTRIES = 2**22  # of the inputs that are predicted at once
_MOST_ROWS = 4096  # likewise, however narrow they are


@dataclass(frozen=True)
class SavedModel:
    """A readout of frozen features, with the preprocessing of its training samples.

    Its methods take new samples as the training samples were given. For a table that is a data frame or a file, whose
    columns are found by name; a model of one column of text also takes a list of texts. For arrays and images it is a
    batch, a Dataset, a list of Pillow's images, a file, or a folder of images.

    For a table, the options are ``delimiter``, ``decimal``, ``encoding``, ``header``, ``sheet``, ``date_order`` and
    ``multiline``.
    """

    features: FeatureMap
    weights: Array
    intercept: Array
    preprocessing: Preprocessing
    metadata: Metadata

    @property
    def matrix(self) -> Array:
        """The matrix F of random features."""
        return as_layer(self.features, "matrix").matrix.numpy()

    def predict(self, x: Any, **options: Any) -> np.ndarray:
        """A value or a class label for each sample."""
        return self._predictions(self._outputs(x, (), options)[0])

    def predict_proba(self, x: Any, **options: Any) -> pd.DataFrame:
        """The probabilities, with a column for each class."""
        chances = self._probabilities(self._outputs(x, (), options)[0])
        return chances.set_axis(x.index) if isinstance(x, pd.DataFrame) else chances

    def predict_frame(self, x: Any, keep: Sequence[str] = (), **options: Any) -> pd.DataFrame:
        """The column ``prediction``, and any probabilities. Several outputs are numbered from 0.

        Before them come the columns of a table that ``keep`` names, as text, or the column ``file`` for image files.
        """
        outputs, shown = self._outputs(x, [keep] if isinstance(keep, str) else keep, options)
        values = self._predictions(outputs)
        frame = (
            pd.DataFrame(values).add_prefix("prediction_") if values.ndim > 1 else pd.DataFrame({"prediction": values})
        )
        if self.metadata.logits:
            frame = frame.join(self._probabilities(outputs).add_prefix("probability_"))
        if shown is None:
            return frame
        if clashing := [name for name in shown if name in frame]:
            raise ValueError(f"a column named {clashing[0]!r} cannot be kept beside the predictions")
        return shown.reset_index(drop=True).join(frame)

    def _outputs(self, x: Any, keep: Sequence[str], options: Mapping[str, Any]) -> tuple[Tensor, pd.DataFrame | None]:
        x = inputs_of_dataset(x) if isinstance(x, Dataset | DataLoader) else x
        samples = self.preprocessing.read(x, keep, options, may_be_sparse=isinstance(self.features, Identity))
        weights, outputs = torch.from_numpy(self.weights), []
        for rows in samples.batches:
            parts = [rows] if rows.is_sparse else rows.split(min(_MOST_ROWS, max(1, _ENTRIES // rows.shape[1])))
            outputs += [self.features(part.double()) @ weights for part in parts]
        return torch.cat(outputs) + torch.from_numpy(self.intercept), samples.shown

    def _predictions(self, outputs: Tensor) -> np.ndarray:
        if self.metadata.classes is None:
            return outputs.squeeze(1).numpy()
        return np.array(self.metadata.classes)[class_index(outputs).numpy()]

    def _probabilities(self, outputs: Tensor) -> pd.DataFrame:
        if not self.metadata.logits:
            raise ValueError("this model gives no probabilities; train it with loss=logistic")
        return pd.DataFrame(probabilities(outputs).numpy(), columns=self.metadata.classes)

    def packed(self) -> bytes:
        """The contents of its file."""
        return pack(Contents(**vars(self)))

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.packed())

    def with_network(self, network: Any) -> Self:
        """The same model with its network, which is given as in ``load_model``."""
        if network is None:
            return self
        if not isinstance(self.features, Frozen):
            raise ValueError(f"this model has {self.features.description}, and takes no network")
        if isinstance(network, str | list):
            recipe = self.features.recipe
            if unnamed := unnamed_targets(recipe, [network] if isinstance(network, str) else network):
                raise ValueError(f"the model's network is made by {', '.join(unnamed.values())}, which was not named")
            network = instantiate("network", recipe)
        return dataclasses.replace(self, features=self.features.with_network(network))

    def __getstate__(self) -> dict[str, Any]:
        """A user's own network goes along, since nothing in the model's file can make it again."""
        features = self.features
        network = features.network if isinstance(features, Frozen) and features.name == Frozen.name else None
        return {"packed": self.packed(), "network": None if network is None else network.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        where = "the pickled model"
        contents = (
            unpack(io.BytesIO(state["packed"]), where) if "packed" in state else from_pickled_fields(state, where)
        )
        vars(self).update(vars(SavedModel(*contents).with_network(state.get("network"))))


def load_model(path: str | os.PathLike, network: Any = None) -> SavedModel:
    """Open the ``model.npz`` of a run, or of the folder ``path``.

    A model of your own network predicts only with ``network``: the module or function itself, or else its
    ``_target_`` named again, in a list if it has several.
    """
    path = Path(path).expanduser()
    path = path / MODEL if path.is_dir() else path
    return SavedModel(*unpack(path, str(path))).with_network(network)
