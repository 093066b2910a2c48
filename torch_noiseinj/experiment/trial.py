"""One trial on synthetic data. All its points share the teacher, the samples, F and the test set."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj import equivalence
from torch_noiseinj.activations import get_activation
from torch_noiseinj.experiment.config import Config
from torch_noiseinj.experiment.plan import group_by
from torch_noiseinj.experiment.records import Measurement, Point, Trace
from torch_noiseinj.experiment.sgd_trial import measure_sgd
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.path import solve_path
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.solvers import Request, Solution
from torch_noiseinj.formulations import FORMULATIONS
from torch_noiseinj.model import CPU, draw_matrix
from torch_noiseinj.streams import Stream, numpy_stream, torch_stream

EQUIVALENCE_SAMPLES = 20_000


class Data(NamedTuple):
    direction: Tensor
    x: Tensor
    y: Tensor
    test: HeldOut


def draw_data(config: Config, inputs: int, samples: int, seed: int, device: torch.device) -> Data:
    """Drawn on the CPU in float64, so that every device and dtype sees the same data."""
    teacher, direction = (
        config.teacher.build(),
        torch.from_numpy(numpy_stream(seed, Stream.TEACHER).standard_normal(inputs)),
    )
    direction /= direction.norm()

    def draw(stream: Stream, count: int) -> tuple[Tensor, Tensor]:
        x = torch.from_numpy(numpy_stream(seed, stream).standard_normal((count, inputs)))
        y = teacher(x @ direction, torch_stream(CPU, seed, stream, 1))
        return x.to(device), y[:, None].to(device)

    test = HeldOut(*draw(Stream.TEST, config.test_samples), teacher.classifies)
    return Data(direction.to(device), *draw(Stream.TRAIN, samples), test)


def measure(config: Config, points: list[Point], seed: int, device: torch.device) -> list[Measurement]:
    found: dict[Point, Measurement] = {}
    for inputs, sharing in group_by(points, lambda point: point.input_dim).items():
        data = draw_data(config, inputs, max(point.samples for point in sharing), seed, device)
        for (kind, name), group in group_by(sharing, lambda point: (point.feature_matrix, point.activation)).items():
            matrix = draw_matrix(kind, inputs, max(point.num_features for point in group), seed).to(device)
            design = Design(data.x, matrix, get_activation(name), None, seed, getattr(torch, config.dtype))
            found.update(_measure_model(config, group, design, data))
    return [found[point] for point in points]


def _measure_model(config: Config, points: list[Point], base: Design, data: Data) -> dict[Point, Measurement]:
    """The points that differ only in width, copies and ridge are one pass; all are scored in one more."""
    found, weights = {}, {}
    if config.solver == "sgd":
        for point in points:
            design = replace(base, x=data.x[: point.samples], augmentation=point.augmentation)
            weights[point], found[point] = measure_sgd(
                design.narrowed(point.num_features), data.y[: point.samples], point, config.sgd.build(), data.test
            )
    else:
        solutions: dict[Point, Solution] = {}
        for group in group_by(points, lambda p: (p.samples, p.formulation, p.level and (p.method, p.level))).values():
            samples, first = group[0].samples, group[0]
            kind = FORMULATIONS[first.formulation]
            design = kind(data.x[:samples], base.matrix, base.activation, first.augmentation, base.seed, base.dtype)
            requests = [Request(point.num_features, point.copies, point.ridge or 0.0) for point in group]
            solutions.update(zip(group, solve_path(design, Targets(data.y[:samples]), requests), strict=True))
        weights = {point: solution.weights for point, solution in solutions.items()}
        errors = data.test.errors(base.clean, base.width, list(weights.values()))
        for (point, solution), error in zip(solutions.items(), errors, strict=True):
            found[point] = Measurement(train_error=solution.train_error, test_error=error, solver=solution.solver)
    if config.equivalence:
        for point, w in weights.items():
            design = replace(base, augmentation=point.augmentation).narrowed(point.num_features)
            check = equivalence.compare(design, w[:, 0].double(), data.direction, EQUIVALENCE_SAMPLES)
            trace = Trace(x=list(check.centres), measured=list(check.density), predicted=list(check.gaussian_density))
            traces = found[point].traces | {"density": trace}
            found[point] = found[point].model_copy(update={"distance": check.distance, "traces": traces})
    return found
