"""Fresh copies for every step of training, drawn so that gradients pass through them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.modules import in_mode
from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj._util.user_code import inputs_given_as_bytes
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import LAYER, Step, acts_entrywise, same_batch
from torch_noiseinj.features.trainable import why_layer_stops_gradients, why_no_gradient
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.batches import Form

# Applies what an augmentation does at a stage. The inputs are (samples, inputs). The values at a later stage are
# (candidates, samples, width), and all those candidates get the same draw. Those at the stage ``layer`` are a tuple
# that collects the draws for a network's layers.
Augment = Callable[[str, Any], Any]


def can_share_draws(augmentation: Augmentation | None) -> bool:
    """Whether one ``Perturber`` can serve several candidates. If not, each needs its own, with the same seed."""
    return augmentation is None or augmentation.stages == ["input"] or acts_entrywise(augmentation)


class Perturber:
    """Perturbs one batch after another with an augmentation, from a random stream of its own.

    The stream depends only on the ``seed``. So all strengths of a method scale the same noise, and a candidate's
    copies do not depend on which other candidates are trained beside it.
    """

    def __init__(self, augmentation: Augmentation | None, seed: int, device: torch.device, form: Form | None) -> None:
        self.augmentation, self.device, self.form = augmentation, device, form
        self.generator = torch_stream(device, seed, Stream.COPIES)
        self.stages = [] if augmentation is None else augmentation.stages
        self._is_entrywise = augmentation is not None and acts_entrywise(augmentation)

    def for_batch(self, samples: int) -> Augment:
        """Return the function that perturbs the next batch, of so many ``samples``, at each of its stages."""
        if self.augmentation is None:
            return lambda stage, values: values
        if self._is_entrywise:
            return functools.partial(self._by_drawing, self.augmentation)
        steps = self.augmentation.steps(samples, self.generator, self.device)
        return functools.partial(self._by_calling, self.augmentation, steps)

    def _by_drawing(self, augmentation: Augmentation, stage: str, values: Tensor) -> Tensor:
        """Perturb the values of all candidates with one draw of random numbers."""
        if stage != augmentation.stage:
            return values
        draw = augmentation.draw(values.shape[-2:], self.device, self.generator)
        return augmentation.perturb(values, draw.expand(values.shape))

    def _by_calling(self, augmentation: Augmentation, steps: list[Step], stage: str, values: Any) -> Any:
        """Perturb ``values`` by calling those of the augmentation's ``steps`` that belong to this ``stage``.

        Inputs are converted to the shape and dtype in which the user gave them, and back. At a later stage, ``values``
        belongs to a single candidate, whose leading axis is dropped for the call.
        """
        if stage not in self.stages:
            return values
        if stage == LAYER:
            return [draw.for_whole_batch() for step_stage, step in steps if step_stage == LAYER for draw in step(())]
        form = self.form if stage == "input" else None
        batch = values.reshape(values.shape[-2:]).clone() if form is None else form.batch(values)
        with in_mode(augmentation, training=True), inputs_given_as_bytes(form is not None and form.is_bytes):
            for step_stage, step in steps:
                if step_stage == stage:
                    batch = same_batch(augmentation.title, batch, step(batch))
        return batch.reshape(values.shape).to(values) if form is None else form.rows(batch, values)


def why_gradients_stop(design: Design) -> str | None:
    """Say why no gradient gets through the design's augmentation inside the model, or return ``None`` if one does."""
    perturber = Perturber(design.augmentation, 0, design.x.device, design.form)
    values = design.clean_features()[None].requires_grad_()
    for draw in perturber.for_batch(len(design.x))(LAYER, ()):
        if reason := why_layer_stops_gradients(design.features, design.x.to_dense(), draw):
            return reason
    for stage in set(perturber.stages) - {"input", LAYER}:
        augment = perturber.for_batch(len(design.x))
        if reason := why_no_gradient(functools.partial(augment, stage, values), [values]):
            return reason
    return None
