"""Sources that can draw any number of samples, and so have a theory: their base, a mixture, and a user's function."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import count_from_ratio, required
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import name_of, seeded
from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.source import Size, Source, Split, register
from torch_noiseinj.data.target import MAX_CLASSES
from torch_noiseinj.features.fingerprint import behaviour
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.samples.batches import Form

_SAMPLES_OF_A_CALL = 240  # that a user's function draws at once. Most numbers of classes divide it
_CALLS_FOR_CLASSES = 20  # from which its classes are learned


class Generated(Source):
    """Base class of the sources whose trials each draw a problem and samples of their own. It needs ``draw``."""

    keys: ClassVar[tuple[str, ...]] = ("input_dim", "samples_per_dim", "test_samples", "solver", "panels")
    is_generated = True
    default_width = None
    decimals = 14
    label_variance = 0.0  # of a label given its input, for a source with the key ``bias_variance``

    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        options.data.refuse_unused((), f"data={self.name}")

    def sizes(self, input_dim: int | None, samples_per_dim: list[float] | None) -> list[Size]:
        """Return a size for each ratio in ``samples_per_dim``, all with ``input_dim`` inputs."""
        inputs = required("input_dim", input_dim)
        return [
            Size(inputs, count_from_ratio("samples_per_dim", ratio, inputs, "samples"), ratio)
            for ratio in required("samples_per_dim", samples_per_dim)
        ]

    def draw(self, seed: int, stream: tuple[int, ...], count: int, inputs: int) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets of ``count`` samples, from a random ``stream`` of the problem of ``seed``.

        Fewer samples must be the first of more.
        """
        raise NotImplementedError

    def split(self, seed: int, size: Size) -> Split:
        training = self.draw(seed, (Stream.TRAIN,), size.samples, size.inputs)
        return Split(*training, *self.draw(seed, (Stream.TEST,), self.options.test_samples, size.inputs))

    def _set_classes(self, classes: int) -> None:
        self.task, self.classes, self.outputs = "classification", classes, 1 if classes == 2 else classes


@register
class Mixture(Generated):
    """Equally likely classes of standard normal inputs, whose means have the same length and random directions."""

    name = "mixture"
    keys = (*Generated.keys, "mixture")
    task = "classification"

    def at(self, settings: Mapping[str, Any]) -> Self:
        varied = super().at(settings)
        varied._set_classes(varied.settings["classes"])
        return varied

    def draw(self, seed: int, stream: tuple[int, ...], count: int, inputs: int) -> tuple[Tensor, Tensor]:
        classes, separation = self.settings["classes"], self.settings["separation"]
        means = numpy_stream(seed, Stream.TEACHER).standard_normal((classes, inputs))
        means *= separation / np.linalg.norm(means, axis=1, keepdims=True)
        labels = (classes * numpy_stream(seed, *stream, 1).random(count)).astype(int)
        x = numpy_stream(seed, *stream).standard_normal((count, inputs)) + means[labels]
        return torch.from_numpy(x), torch.from_numpy(class_targets(labels, classes))


@register
class Drawn(Generated):
    """The samples that a user's ``function`` draws. Labels of whole numbers or words are classes."""

    name = "function"
    keys = tuple(key for key in Generated.keys if key not in ("input_dim", "panels"))
    runs_user_code = True

    def __init__(self, options: SourceOptions, function: Callable[..., Any] | None = None) -> None:
        super().__init__(options)
        if function is None:
            raise ValueError("data=function is for Python: pass the function that draws samples to ni.compare")
        self.function = function
        x, labels = self._samples(0, (Stream.TRAIN,), _CALLS_FOR_CLASSES * _SAMPLES_OF_A_CALL)
        self.inputs, self.form = x[0].numel(), Form(x.shape[1:], torch.float64) if x.ndim > 2 else None
        self.task, self.outputs, self._labels = "regression", labels[0].size, np.unique(labels)
        are_few_whole = labels.dtype.kind != "f" or (len(self._labels) <= MAX_CLASSES and not (labels % 1).any())
        if options.data.task == "classification" or (
            options.data.task == "auto" and labels.ndim == 1 and are_few_whole
        ):
            if not 1 < len(self._labels) <= MAX_CLASSES:
                raise ValueError(f"{name_of(function)} draws {len(self._labels)} classes; for values, set data.task")
            self._set_classes(len(self._labels))
        self.fingerprint = behaviour(torch.cat(self.draw(0, (Stream.TRAIN,), _SAMPLES_OF_A_CALL, self.inputs), 1))
        self.description = [f"Target: {self.task}, from {name_of(function)}. Set data.task if that is wrong."]

    def _call(self, seed: int) -> tuple[Tensor, np.ndarray]:
        """Call the function with seeded generators, and return its samples checked and shuffled."""
        parameters, rng = inspect.signature(self.function).parameters.values(), np.random.default_rng(seed)
        needed = [each for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD]
        with seeded(CPU, seed):
            drawn = self.function(*(_SAMPLES_OF_A_CALL, rng)[: max(len(needed), 1)])
        if not isinstance(drawn, tuple | list) or [np.shape(part)[:1] for part in drawn] != [(_SAMPLES_OF_A_CALL,)] * 2:
            raise ValueError(f"{name_of(self.function)}(count) must return (x, y), each with that many samples")
        x, y = as_tensor("x", drawn[0], CPU), np.asarray(drawn[1].detach() if torch.is_tensor(drawn[1]) else drawn[1])
        order = rng.permutation(len(x))
        return (x[:, None] if x.ndim == 1 else x)[order], (y[:, 0] if y.shape[1:] == (1,) else y)[order]

    def _samples(self, seed: int, stream: tuple[int, ...], count: int) -> tuple[Tensor, np.ndarray]:
        calls = [self._call(derive_seed(seed, *stream, call)) for call in range(math.ceil(count / _SAMPLES_OF_A_CALL))]
        if len(calls) > 1 and torch.equal(calls[0][0].sort(0).values, calls[1][0].sort(0).values):
            raise ValueError(
                f"{name_of(self.function)} draws the same samples in every call. Let it use the global generators of "
                "torch or NumPy without seeding them, or take a NumPy generator as its second argument"
            )
        return torch.cat([x for x, _ in calls])[:count], np.concatenate([y for _, y in calls])[:count]

    def sizes(self, input_dim: int | None, samples_per_dim: list[float] | None) -> list[Size]:
        return super().sizes(self.inputs, samples_per_dim)

    def draw(self, seed: int, stream: tuple[int, ...], count: int, inputs: int) -> tuple[Tensor, Tensor]:
        x, labels = self._samples(seed, stream, count)
        if self.task == "regression":
            return x.flatten(1), as_tensor("y", labels, CPU).reshape(count, -1)
        if len(unknown := np.setdiff1d(labels, self._labels)):
            raise ValueError(
                f"{name_of(self.function)} drew the very rare class {unknown[0]}; for counts, set data.task"
            )
        return x.flatten(1), torch.from_numpy(class_targets(np.searchsorted(self._labels, labels), self.classes))
