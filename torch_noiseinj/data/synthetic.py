"""The data sources that generate their samples."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj._util.checks import count_from_ratio, required
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.streams import Stream, numpy_stream, torch_stream
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.source import Size, Source, Split, register
from torch_noiseinj.teacher import Teacher

# torch draws normal numbers in blocks of this size. With whole blocks, the label noise of a smaller training part is
# the start of that of a larger one.
_NORMAL_BLOCK = 16


@register
class Synthetic(Source):
    """The paper's data: standard Gaussian inputs, labelled by a teacher that reads one direction."""

    name = "synthetic"
    keys = ("input_dim", "samples_per_dim", "teacher", "test_samples", "formulation", "solver", "equivalence", "panels")
    intercept = False
    default_width = None
    decimals = 14

    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        options.data.refuse_unused((), f"data={self.name}")
        self.task = "classification" if self.teacher(options).classifies else "regression"

    @classmethod
    def teacher(cls, options: SourceOptions) -> Teacher:
        return Teacher(**options.teacher.model_dump())

    @classmethod
    def title(cls, options: SourceOptions) -> str:
        noise = [f"{key}={value:g}" for key, value in options.teacher if key != "name" and value]
        return ", ".join([f"teacher={options.teacher.name}", *noise])

    def sizes(self, input_dim: int | None, samples_per_dim: list[float] | None) -> list[Size]:
        """Return a size for each ratio in ``samples_per_dim``, all with ``input_dim`` inputs."""
        inputs = required("input_dim", input_dim)
        return [
            Size(inputs, count_from_ratio("samples_per_dim", ratio, inputs, "samples"), ratio)
            for ratio in required("samples_per_dim", samples_per_dim)
        ]

    def split(self, seed: int, size: Size) -> Split:
        """Draw a teacher's direction, and training and test samples that it labels."""
        teacher = self.teacher(self.options)
        direction = torch.from_numpy(numpy_stream(seed, Stream.TEACHER).standard_normal(size.inputs))
        direction /= direction.norm()

        def draw(stream: Stream, count: int) -> tuple[Tensor, Tensor]:
            x = torch.from_numpy(numpy_stream(seed, stream).standard_normal((count, size.inputs)))
            scores = functional.pad(x @ direction, (0, -count % _NORMAL_BLOCK))
            return x, teacher(scores, torch_stream(CPU, seed, stream, 1))[:count, None]

        return Split(*draw(Stream.TRAIN, size.samples), *draw(Stream.TEST, self.options.test_samples), direction)
