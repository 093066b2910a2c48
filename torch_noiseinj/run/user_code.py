"""The objects behind a run's ``custom``, ``network`` and ``pretrained``."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj._util.instantiation import instantiate
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.augment.base import is_called_for_each_sample
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Pretrained
from torch_noiseinj.features.encoders import load_encoder
from torch_noiseinj.features.fingerprint import behaviour
from torch_noiseinj.features.network import Network
from torch_noiseinj.fit import Design
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.sparse import take
from torch_noiseinj.store.configuration import Config

_PROBE_ROWS = 8  # on which augmentations are tried
_SAMPLE_ROWS = 64  # on which a network is


class Objects(NamedTuple):
    """What a caller in Python gives in place of a ``_target_``."""

    custom: dict[str, dict[float, Any]]  # by name and level
    network: Network | None = None


def _recipe(config: Config, features: str) -> dict[str, Any]:
    if features != Pretrained.name:
        return config.user_code.network
    name = config.user_code.pretrained.name
    if name is None:
        raise ValueError("features=pretrained needs pretrained.name, such as facebook/dinov2-small")
    folder = Path(name).expanduser()
    return config.user_code.pretrained.model_dump() | {"name": str(folder.resolve()) if folder.is_dir() else name}


def _frozen(config: Config, name: str, given: Network | None, rows: Tensor, form: Form) -> Frozen:
    kind, recipe = FEATURE_MAPS[name], _recipe(config, name)
    assert issubclass(kind, Frozen)
    network = Network(load_encoder(**recipe)) if kind is Pretrained else given or Network(instantiate(name, recipe))
    if getattr(network.function, "reads", None) == "images" and config.source.data.name != "images":
        raise ValueError(f"this pretrained model reads images, so it needs data=images, not {config.source.data.name}")
    if not (form.is_continuous or form.is_text or network.takes_integers):
        form = form._replace(dtype=rows.dtype)
    form, network.device = network.own_form(form), rows.device
    return kind(network.checked_width(rows, form), form, network, recipe, network.weights_hash)


@dataclass(frozen=True)
class OwnCode:
    custom: dict[str, dict[float, Augmentation | None]]  # by name and level
    frozen: dict[str, Frozen]  # by the value of ``features``
    sample: Callable[[], Tensor]  # a few rows on which to try them

    @classmethod
    def of(cls, config: Config, source: Source, given: Objects | None, device: torch.device) -> Self:
        sweeps, given = list(config.grid.by_panel.values()), given or Objects({})
        used = {*config.user_code.corruptions, *(method for sweep in sweeps for method in sweep["methods"] or ())}
        maps = {name for sweep in sweeps for name in sweep["features"] or () if issubclass(FEATURE_MAPS[name], Frozen)}

        @functools.cache
        def sample() -> Tensor:
            size, *_ = source.sizes(sweeps[0]["input_dim"], sweeps[0]["samples_per_dim"])
            return take(source.split(0, size).x, slice(_SAMPLE_ROWS)).to_dense().to(device, copy=True)

        custom = {}
        for name, entry in config.user_code.entries().items():
            if name in used:
                made = given.custom.get(name) or {v: instantiate(f"custom.{name}", entry.at(v)) for v in entry.values}
                custom[name] = {level: check_augmentation(each) for level, each in made.items()}
        frozen = {}
        for name in maps:
            form = source.form or Form(sample().shape[1:], torch.float64)
            frozen[name] = _frozen(config, name, given.network, sample(), form)
        return cls(custom, frozen, sample)

    def fingerprints(self, designs: dict[str, Design]) -> dict[str, str]:
        """Trying each piece on the ``sample``, in the run's ``designs`` of it, also finds its faults early.

        Devices draw different numbers, so each has its own fingerprints of what is random.
        """
        found = {}
        for features, design in designs.items():
            device = design.x.device.type
            if (frozen := self.frozen.get(features)) is not None and frozen.network is not None:
                found[features] = frozen.network.fingerprint(design.x, frozen.form)
                rows = design.x[: 1 if isinstance(frozen, Pretrained) else None]  # its settings come with its weights
                found[f"{features} settings on {device}"] = frozen.network.settings_fingerprint(rows, frozen.form)
            for name, members in self.custom.items():
                for level, augmentation in members.items():
                    tried = replace(design, x=design.x[:_PROBE_ROWS], augmentation=augmentation)
                    if augmentation is not None and augmentation.stage == "input":
                        rows = tried.perturbed(tried.x, augmentation, 0)
                    else:
                        rows = tried.materialised(1)
                    calls = ", called for each sample" if is_called_for_each_sample(augmentation) else ""
                    found[f"{name} at {level:g} with {features} on {device}"] = behaviour(rows) + calls
        return found
