"""A fitted model with its preprocessing, whatever data it was fitted on."""

import dataclasses
import functools
import io
import os
from collections.abc import Callable, Mapping, Sequence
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
from torch_noiseinj.activations import Activation, unwrapped
from torch_noiseinj.data.model_file import MODEL, ModelContents, from_pickled_fields, pack, unpack
from torch_noiseinj.data.torch_datasets import inputs_of_dataset
from torch_noiseinj.features import Frozen, Identity, RandomLayer, as_layer
from torch_noiseinj.features.saved_activation import MissingFunction, checked_activation, is_built_in
from torch_noiseinj.losses import probabilities
from torch_noiseinj.metrics import class_index


@dataclass(frozen=True)
class SavedModel(ModelContents):
    """A readout of frozen features, with the preprocessing of its training samples.

    Its methods take new samples as the training samples were given. For a table that is a data frame or a file, whose
    columns are found by name; a model of one column of text also takes a list of texts. For arrays and images it is a
    batch, a Dataset, a list of Pillow's images, a file, or a folder of images.

    For a table, the options are ``delimiter``, ``decimal``, ``encoding``, ``header``, ``sheet``, ``date_order`` and
    ``multiline``.

    A model with ``test_copies`` averages its outputs over that many copies of each sample. A sample's copies depend on
    that sample alone, so it gets the same prediction in any batch and in any call.
    """

    @property
    def test_copies(self) -> float:
        """The number of copies of a sample over which a prediction is averaged. With 0 it is of the clean sample."""
        return 0 if self.averaging is None else self.averaging.test_copies

    @property
    def own_activation(self) -> Activation | None:
        """The activation if it is a user's function, which the model's file cannot hold, and otherwise ``None``."""
        if isinstance(self.features, RandomLayer) and not is_built_in(self.features.activation):
            return self.features.activation
        return None

    @property
    def matrix(self) -> Array:
        """The matrix F of random features."""
        return as_layer(self.features, "matrix").matrix.numpy()

    @property
    def network(self) -> Any:
        """The network that makes the features: the user's own, or with ``train_features`` its trained copy."""
        if not isinstance(self.features, Frozen):
            raise ValueError(f"this model has {self.features.description}, and no network")
        return self.features.runner.function

    def predict(self, x: Any, **options: Any) -> np.ndarray:
        """Return a value or a class label for each sample."""
        return self._predictions(self._outputs(x, (), options)[0])

    def predict_proba(self, x: Any, **options: Any) -> pd.DataFrame:
        """Return the probabilities, with a column for each class. This needs a model with ``loss=logistic``."""
        class_probabilities = self._probabilities(self._outputs(x, (), options)[0])
        return class_probabilities.set_axis(x.index) if isinstance(x, pd.DataFrame) else class_probabilities

    def predict_frame(self, x: Any, keep: Sequence[str] = (), **options: Any) -> pd.DataFrame:
        """Return a data frame with the column ``prediction``, and the probabilities if the model gives any.

        Several outputs are numbered from 0. Before them come the columns of a table that ``keep`` names, as text, or
        the column ``file`` for image files.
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
            raise ValueError(f"a column named {clashing[0]!r} cannot be kept beside the predictions; rename it")
        return shown.reset_index(drop=True).join(frame)

    def _outputs(self, x: Any, keep: Sequence[str], options: Mapping[str, Any]) -> tuple[Tensor, pd.DataFrame | None]:
        """Read new samples, and return the readout's raw outputs with any columns to show beside them."""
        features_of: Callable[[Tensor], Tensor] = self.features
        if self.averaging is not None:
            features_of = functools.partial(self.averaging.restored().features, self.features)
        x = inputs_of_dataset(x) if isinstance(x, Dataset | DataLoader) else x
        samples = self.preprocessing.read(x, keep, options, may_be_sparse=isinstance(self.features, Identity))
        weights = torch.from_numpy(self.weights)
        outputs = [features_of(batch.double()) @ weights for batch in samples.batches()]
        return torch.cat(outputs) + torch.from_numpy(self.intercept), samples.shown

    def _predictions(self, outputs: Tensor) -> np.ndarray:
        """Turn the readout's outputs into class labels, or for regression into values."""
        if self.metadata.classes is None:
            return outputs.squeeze(1).numpy()
        return np.array(self.metadata.classes)[class_index(outputs).numpy()]

    def _probabilities(self, outputs: Tensor) -> pd.DataFrame:
        """Turn the readout's logits into a data frame of probabilities, with a column for each class."""
        if not self.metadata.logits:
            raise ValueError("this model gives no probabilities; train it with loss=logistic")
        return pd.DataFrame(probabilities(outputs).numpy(), columns=self.metadata.classes)

    def packed(self) -> bytes:
        """Return the bytes that ``save`` writes."""
        return pack(self)

    def save(self, path: str | Path) -> None:
        """Write the model to a file that ``load_model`` opens."""
        write_atomically(Path(path), self.packed())

    def with_network(self, network: Any) -> Self:
        """Return this model with the user's ``network`` attached, given as in ``load_model``. ``None`` changes nothing.

        For safety, the classes that the model's file names are imported only if ``network`` names them again.
        """
        if network is None:
            return self
        if not isinstance(self.features, Frozen):
            raise ValueError(f"this model has {self.features.description}, and takes no network")
        if isinstance(network, str | list):
            recipe = self.features.recipe
            if unnamed := unnamed_targets(recipe, [network] if isinstance(network, str) else network):
                raise ValueError(
                    f"the model's network is made by {', '.join(unnamed.values())}, which was not named. For safety, "
                    "it is imported only if you name it as the network"
                )
            network = instantiate("network", recipe)
        return dataclasses.replace(self, features=self.features.with_network(network))

    def with_activation(self, activation: Any) -> Self:
        """Return this model with the user's ``activation``, given as in ``load_model``. ``None`` changes nothing."""
        if activation is None:
            return self
        if not isinstance(layer := self.features, RandomLayer):
            raise ValueError(f"this model has {layer.description}, and takes no activation")
        checked = checked_activation(activation, layer.activation, layer.matrix)
        return dataclasses.replace(self, features=dataclasses.replace(layer, activation=checked))

    def with_augmentation(self, augmentation: Any) -> Self:
        """Return this model with the user's ``augmentation``, given as in ``load_model``. ``None`` changes nothing.

        It is checked by the features of its copies, so a network or an activation must be attached first.
        """
        if augmentation is None:
            return self
        if self.averaging is None:
            raise ValueError("this model predicts from the clean inputs, and takes no augmentation; leave it out")
        return dataclasses.replace(self, averaging=self.averaging.with_augmentation(augmentation, self.features))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model as the bytes of its file, and the user's own code, which that file cannot rebuild."""
        features = self.features
        # A pretrained model is a subclass with another name. The file rebuilds that, so it is not pickled.
        network = features.network if isinstance(features, Frozen) and features.name == Frozen.name else None
        state: dict[str, Any] = {"packed": self.packed(), "network": None if network is None else network.function}
        if (activation := self.own_activation) is not None and not isinstance(activation.function, MissingFunction):
            state["activation"] = unwrapped(activation)
        if self.averaging is not None and self.averaging.own_augmentation is not None:
            state["augmentation"] = self.averaging.own_augmentation
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled model: from the bytes of its file, or from the separate fields that format 1 pickled."""
        file_label = "the pickled model"
        if "packed" in state:
            model = SavedModel(**vars(unpack(io.BytesIO(state["packed"]), file_label)))
        else:
            model = SavedModel(**vars(from_pickled_fields(state, file_label)))
        if model.averaging is not None:
            attached = model.averaging.model_copy(update={"own_augmentation": state.get("augmentation")})
            model = dataclasses.replace(model, averaging=attached)
        restored = model.with_network(state.get("network")).with_activation(state.get("activation"))
        vars(self).update(vars(restored))  # a frozen dataclass refuses ordinary assignment


def load_model(
    path: str | os.PathLike, network: Any = None, *, activation: Any = None, augmentation: Any = None
) -> SavedModel:
    """Open the ``model.npz`` of a run, or of the folder ``path``.

    The file holds none of your own code, and for safety loading imports none by itself. A model that needs some
    predicts only if you give it again:

    Args:
        network: The module or function itself, or else its ``_target_``, in a list if it has several.
        activation: The function itself, or its dotted name.
        augmentation: For a model with ``test_copies``, the augmentation itself, or else its ``_target_``, in a list if
            it has several.
    """
    path = Path(path).expanduser()
    path = path / MODEL if path.is_dir() else path
    model = SavedModel(**vars(unpack(path, str(path))))
    return model.with_network(network).with_activation(activation).with_augmentation(augmentation)
