"""A fitted model of arrays or images, with their scaling."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from torch_noiseinj.arrays.images import files_in, is_image_file, pixels, read_images
from torch_noiseinj.arrays.read import inputs_in
from torch_noiseinj.batches import Form, as_images, as_rows, scale_caution
from torch_noiseinj.checks import is_sparse
from torch_noiseinj.features import Identity
from torch_noiseinj.model_file import Fitted, SavedModel
from torch_noiseinj.schema import Model
from torch_noiseinj.sparse import as_sparse

_FILES = 1024  # that are read at once


class Scaling(NamedTuple):
    """Rows become (row - mean)·gain."""

    mean: Tensor
    gain: Tensor

    @classmethod
    def learn(cls, rows: Tensor, how: str, left_out: Sequence[int] = ()) -> Self:
        """``shared`` has one mean and one gain for all entries, so that an image can still be shifted.

        The columns ``left_out`` become 0.
        """
        if left_out:
            kept = np.delete(np.arange(rows.shape[1]), left_out)
            mean, gain = rows.new_zeros(2, rows.shape[1])
            mean[kept], gain[kept] = cls.learn(rows[:, kept], how)
            return cls(mean, gain)
        if how == "none":
            return cls(*torch.tensor([0, 1], dtype=rows.dtype, device=rows.device))
        std, mean = torch.std_mean(rows, 0 if how == "each" else None, correction=0)
        varies = std > 100 * torch.finfo(rows.dtype).eps * mean.abs()
        return cls(mean, torch.where(varies, 1 / std, 0))

    def applied(self, rows: Tensor) -> Tensor:
        if rows.is_sparse and not self.mean.any() and (self.gain == 1).all():
            return rows
        return (rows.to_dense() - self.mean).mul_(self.gain)


def rows_of(name: str, x: Any, kind: str) -> tuple[Tensor, Form]:
    if is_sparse(x):
        return as_sparse(name, x), Form((x.shape[1],), torch.float64)
    return as_rows(name, as_images(name, x) if kind == "images" else x, keeps_integers=True)


class Metadata(Model):
    inputs: str  # arrays or images
    shape: tuple[int, ...] | None  # of a sample; None for text
    span: tuple[float, float] | None = None  # of the training samples' values
    classes: list[Any] | None
    logits: bool = False  # whether the outputs give probabilities
    training: dict[str, Any]  # for the record only


@dataclass(frozen=True)
class ArrayModel(SavedModel):
    array_names = Scaling._fields

    metadata: Metadata
    scaling: Scaling

    @classmethod
    def assembled(cls, about: dict[str, Any], fitted: Fitted, arrays: dict[str, Any]) -> Self:
        scaling = Scaling(*(torch.from_numpy(arrays[name]) for name in Scaling._fields))
        return cls(*fitted, Metadata(**about), scaling)

    @property
    def own_arrays(self) -> dict[str, Any]:
        return {name: each.numpy() for name, each in self.scaling._asdict().items()}

    def _of_batch(self, x: Any) -> Tensor:
        about = self.metadata
        if about.inputs == "images" and about.shape and isinstance(x, list) and x and isinstance(x[0], Image.Image):
            x = np.stack([pixels(each, about.shape) for each in x])
        if about.shape and np.shape(x) in (about.shape, about.shape[1:] if about.shape[0] == 1 else None):
            x = x[None] if hasattr(x, "shape") else [x]  # a single sample
        rows, form = rows_of("x", x, about.inputs)
        if (shape := None if form.is_text else form.shape) != about.shape:
            raise ValueError(f"the model takes a batch of samples like {about.shape or 'text'}, got {shape or 'text'}")
        if about.span and not rows.is_sparse and (caution := scale_caution("the new samples", rows, about.span)):
            warnings.warn(caution, stacklevel=3)
        return self.outputs(self.scaling.applied(rows if isinstance(self.features, Identity) else rows.to_dense()))

    def _outputs(self, x: Any) -> tuple[list[str] | None, Tensor]:
        """The names of the image files, if ``x`` is a path to any, and the outputs."""
        if not isinstance(x, str | os.PathLike):
            return None, self._of_batch(x)
        path = Path(x).expanduser()
        if not (path.is_dir() or is_image_file(path)):
            return None, self._of_batch(inputs_in(path))
        if self.metadata.inputs != "images" or self.metadata.shape is None:
            raise ValueError("this model was not fitted on images; give it an NPY, NPZ or .pt file")
        paths = list(filter(is_image_file, files_in(path))) if path.is_dir() else [path]
        if not paths:
            raise ValueError(f"{str(path)!r} holds no images")
        parts = (
            read_images(paths[start : start + _FILES], self.metadata.shape) for start in range(0, len(paths), _FILES)
        )
        names = [each.relative_to(path).as_posix() if path.is_dir() else each.name for each in paths]
        return names, torch.cat([self._of_batch(part) for part in parts])

    def predict(self, x: Any) -> np.ndarray:
        """Values or class labels for a batch, a list of Pillow's images, a file, or a folder of images."""
        return self.predictions(self._outputs(x)[1])

    def predict_proba(self, x: Any) -> pd.DataFrame:
        return self.class_probabilities(self._outputs(x)[1])

    def predict_frame(self, x: Any) -> pd.DataFrame:
        """The predictions and any probabilities, after the column ``file`` for image files."""
        names, outputs = self._outputs(x)
        frame = self.prediction_frame(outputs)
        if names is not None:
            frame.insert(0, "file", names)
        return frame
