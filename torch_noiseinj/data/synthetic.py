"""The paper's data: Gaussian inputs that a teacher labels."""

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj import theory
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.instantiation import import_function
from torch_noiseinj._util.streams import Stream, numpy_stream, torch_stream
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.generated import Generated
from torch_noiseinj.data.source import Size, Split, register
from torch_noiseinj.features.fingerprint import function_fingerprint
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.teacher import Teacher

# torch draws normal numbers in blocks of this size. With whole blocks, the label noise of a smaller training part is
# the start of that of a larger one.
_NORMAL_BLOCK = 16
_SECOND_TRAINING_PART = (Stream.TRAIN, 2)  # its random stream


FUNCTION = "function"  # the name of the teacher whose function the user gives


def built_in_teacher(name: str) -> Teacher:
    """Return the teacher of that name, without label noise."""
    try:
        return Teacher(name)
    except ValueError as error:
        raise ValueError(f"{error}. For any other, set teacher=function teacher.function=DOTTED.NAME") from None


def with_label_noise(teacher: Teacher, flip_prob: float, noise_std: float) -> Teacher:
    """Return the teacher with that noise on its labels. If the noise does not suit it, the error names the key."""
    if (flip_prob, noise_std) == (teacher.flip_prob, teacher.noise_std):
        return teacher
    try:
        return dataclasses.replace(teacher, flip_prob=flip_prob, noise_std=noise_std)
    except ValueError as error:
        raise ValueError(f"teacher.{error}") from None


@register
class Synthetic(Generated):
    """Gaussian inputs, labelled by a teacher that reads one direction of them. By default this is the paper's data."""

    name = "synthetic"
    keys = (*Generated.keys, "inputs", "teacher", "formulation", "equivalence", "bias_variance", "map_axes")
    has_teacher = True
    intercept = False
    clean_teacher: Teacher

    def __init__(self, options: SourceOptions, teacher: Teacher | None = None) -> None:
        """Make the teacher that the options name, unless a caller in Python passes one."""
        super().__init__(options)
        if teacher is None and options.teacher.function is not None:
            teacher = Teacher(import_function("teacher.function", options.teacher.function))
        self.clean_teacher = with_label_noise(teacher or built_in_teacher(options.teacher.name), 0.0, 0.0)
        self.task = "classification" if self.clean_teacher.classifies else "regression"
        if labels := self.clean_teacher.several_classes:
            self._set_classes(len(labels))
        if options.teacher.function is not None:
            self.runs_user_code = True
            self.fingerprint = function_fingerprint(self.clean_teacher) + (", classes" if labels else "")

    @property
    def label_variance(self) -> float:  # type: ignore[override]
        return self.teacher.noise_variance

    @property
    def teacher(self) -> Teacher:
        """The teacher, with the label noise of the present ``settings``."""
        return with_label_noise(self.clean_teacher, self.settings["flip_prob"], self.settings["noise_std"])

    def check_settings(self) -> None:
        with_label_noise(self.clean_teacher, self.settings["flip_prob"], self.settings["noise_std"])

    @classmethod
    def title(cls, options: SourceOptions) -> str:
        return f"teacher={options.teacher.function or options.teacher.name}"

    def _scales_and_direction(self, seed: int, inputs: int) -> tuple[Tensor | None, Tensor]:
        """Return the inputs' standard deviations, or ``None`` if all are 1, and the teacher's vector for the trial.

        The vector is for the standardised inputs, and has the length 1. With equal variances it points in a random
        direction. Otherwise the keys ``inputs.spread`` and ``inputs.power`` set the variances, and ``inputs.alignment``
        sets each input's share of the signal. An entry of the vector is then the root of that share, with a random
        sign.
        """
        direction = torch.from_numpy(numpy_stream(seed, Stream.TEACHER).standard_normal(inputs))
        spread, power, alignment = (self.settings[name] for name in ("spread", "power", "alignment"))
        if (spread, power) == (1, 0):
            return None, direction / direction.norm()
        variances = theory.input_variances(inputs, spread, power)
        shares = torch.from_numpy(theory.signal_shares(variances, alignment))
        return torch.from_numpy(variances).sqrt(), direction.sign() * shares.sqrt()

    def _draw(self, seed: int, stream: tuple[int, ...], count: int, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draw ``count`` samples from a random stream. Return their inputs, their labels and the teacher's scores.

        A score is the standardised input times the teacher's vector. Labels and scores are (count, 1). The scores are
        padded to a multiple of ``_NORMAL_BLOCK`` while they are labelled. torch draws noise in blocks of that size, and
        with whole blocks a sample gets the same label noise whatever the ``count``.
        """
        scales, direction = self._scales_and_direction(seed, inputs)
        x = torch.from_numpy(numpy_stream(seed, *stream).standard_normal((count, inputs)))
        scores = functional.pad(x @ direction, (0, -count % _NORMAL_BLOCK))
        labels = self.teacher(scores, torch_stream(CPU, seed, *stream, 1))
        y = labels[:count, None]
        if classes := self.clean_teacher.several_classes:
            y = torch.from_numpy(class_targets(np.searchsorted(classes, y[:, 0].numpy()), len(classes)))
        return x if scales is None else x.mul_(scales), y, scores[:count, None]

    def draw(self, seed: int, stream: tuple[int, ...], count: int, inputs: int) -> tuple[Tensor, Tensor]:
        return self._draw(seed, stream, count, inputs)[:2]

    def split(self, seed: int, size: Size) -> Split:
        return super().split(seed, size)._replace(direction=self._scales_and_direction(seed, size.inputs)[1])

    def second_split(self, seed: int, size: Size) -> Split:
        """Return the trial's split with an independent training part, and with the test labels' means as targets.

        Fits on both splits measure a method's bias and variance. A label's mean is the clean label times 1 -
        2·flip_prob, since a flip changes its sign, and added noise has the mean 0.
        """
        if self.clean_teacher.several_classes:
            raise ValueError("bias_variance=true needs a teacher of values or of two classes; leave it out")
        x, y, _ = self._draw(seed, _SECOND_TRAINING_PART, size.samples, size.inputs)
        x_test, _, scores = self._draw(seed, (Stream.TEST,), self.options.test_samples, size.inputs)
        clean_labels = self.clean_teacher(scores.flatten(), torch_stream(CPU, seed, Stream.TEST, 1))[:, None]
        return Split(x, y, x_test, (1 - 2 * self.settings["flip_prob"]) * clean_labels)
