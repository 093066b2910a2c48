"""The objects behind a run's ``custom``, ``network`` and ``pretrained``."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.modules.dropout import _DropoutNd

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.instantiation import import_function, instantiate
from torch_noiseinj._util.modules import module_of, seeded
from torch_noiseinj.activations import Activation, get_activation
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.augment.base import is_called_for_each_sample
from torch_noiseinj.augment.class_noise import has_class_noise
from torch_noiseinj.augment.coverage import as_built_in
from torch_noiseinj.config.types import is_dotted_name
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Pretrained
from torch_noiseinj.features.encoders import load_encoder
from torch_noiseinj.features.fingerprint import behaviour, function_fingerprint
from torch_noiseinj.features.network import Network
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.sparse import take
from torch_noiseinj.store.configuration import Config

# Trying the user's code on a few samples finds its faults early, and shows later whether it has changed.
_SAMPLES_FOR_AUGMENTATIONS = 8
_SAMPLES_FOR_NETWORKS = 64


class PassedObjects(NamedTuple):
    """The objects that a caller in Python passes, where a command would name code to import."""

    custom: dict[str, dict[float, Any]]  # by name and strength
    network: Network | None = None
    activations: Mapping[str, Any] = MappingProxyType({})  # by the names that the key ``activation`` gives them


def _network_recipe(config: Config, features: str) -> dict[str, Any]:
    """Return the keys from which the network of ``features=network`` or ``features=pretrained`` can be built again."""
    if features != Pretrained.name:
        return config.user_code.network
    name = config.user_code.pretrained.name
    if name is None:
        raise ValueError("features=pretrained needs pretrained.name, such as facebook/dinov2-small")
    folder = Path(name).expanduser()
    return config.user_code.pretrained.model_dump() | {"name": str(folder.resolve()) if folder.is_dir() else name}


def _frozen_features(config: Config, name: str, passed: Network | None, examples: Tensor, form: Form) -> Frozen:
    """Load the network of ``features=NAME``, unless one is ``passed``, and return it as a feature map.

    ``form`` is the shape and the dtype of a sample, and is changed to the dtype that the network takes. The network is
    run on the ``examples`` to find how many features it gives.
    """
    kind, recipe = FEATURE_MAPS[name], _network_recipe(config, name)
    assert issubclass(kind, Frozen)
    network = Network(load_encoder(**recipe)) if kind is Pretrained else passed
    if network is None:
        network = Network(instantiate(name, recipe))
    if getattr(network.function, "reads", None) == "images" and config.source.data.name != "images":
        raise ValueError(f"this pretrained model reads images, so it needs data=images, not {config.source.data.name}")
    if not (form.is_continuous or form.is_text or network.takes_integers):  # whole numbers that are no IDs
        form = form._replace(dtype=examples.dtype)
    form = network.own_form(form)
    network.device = examples.device
    return kind(network.checked_width(examples, form), form, network, recipe, network.weights_hash)


def check_elementwise(key: str, function: Callable[[Tensor], Tensor]) -> None:
    """Raise ``ValueError`` if the value of ``function`` at one entry depends on the others, as a softmax's does."""
    values = torch.linspace(-4, 4, 48, dtype=torch.float64, device=CPU).view(6, 8)
    with torch.no_grad(), seeded(CPU, 0):
        whole, corner = function(values), function(values[:3, :5])
    if not torch.allclose(whole[:3, :5], corner, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise ValueError(
            f"{key} must work elementwise, but its value at one entry depends on the others, or is random. For such "
            "features, use features=network"
        )


def _augmentation_fingerprint(design: Design, augmentation: Augmentation | None) -> str:
    """Apply an augmentation to a few samples with a fixed seed, and return a summary of what it made of them."""
    if augmentation is not None and has_class_noise(augmentation):
        return repr(augmentation)  # only a fit can apply it
    tried = replace(design.subset(slice(_SAMPLES_FOR_AUGMENTATIONS)), augmentation=augmentation)
    if augmentation is not None and augmentation.stage == "input":
        rows = tried.corrupted(augmentation, seed=0).to_dense()  # the perturbed inputs
    else:
        rows = tried.materialised(copies=1)  # the features of one copy
    return behaviour(rows) + (", called for each sample" if is_called_for_each_sample(augmentation) else "")


@dataclass(frozen=True)
class UserObjects:
    """The user's augmentations and networks that a run uses, built and ready to call."""

    custom: dict[str, dict[float, Augmentation | None]]  # by name and strength
    frozen: dict[str, Frozen]  # by the value of ``features``
    activations: dict[str, Activation]  # by their dotted names
    examples: Callable[[], Tensor]  # returns a few training samples on which to try them

    @classmethod
    def of(cls, config: Config, source: Source, passed: PassedObjects | None, device: torch.device) -> Self:
        """Build the objects that the configuration names and uses. Those that are ``passed`` are taken as they are."""
        passed = passed or PassedObjects({})

        @functools.cache
        def examples() -> Tensor:
            """Return the first few training samples of one split, at the first size of the first panel."""
            panel = next(iter(config.grid.by_panel.values()))
            size, *_ = source.sizes(panel["input_dim"], panel["samples_per_dim"])
            return take(source.split(0, size).x, slice(_SAMPLES_FOR_NETWORKS)).to_dense().to(device, copy=True)

        custom = {}
        for name, entry in config.user_code.entries().items():
            if name in (*config.user_code.corruptions, *config.grid.all_values("methods")):
                by_strength = passed.custom.get(name) or {
                    level: instantiate(f"custom.{name}", entry.at(level)) for level in entry.values
                }
                custom[name] = {level: check_augmentation(built) for level, built in by_strength.items()}
        frozen = {}
        for name in config.grid.all_values("features"):
            if issubclass(FEATURE_MAPS[name], Frozen):
                form = source.form or Form(examples().shape[1:], torch.float64)
                frozen[name] = _frozen_features(config, name, passed.network, examples(), form)
        activations = {}
        for name in filter(is_dotted_name, config.grid.all_values("activation")):
            function = passed.activations[name] if name in passed.activations else import_function("activation", name)
            activations[name] = replace(get_activation(function), name=name)
            check_elementwise(f"activation={name}", activations[name])
        return cls(custom, frozen, activations, examples)

    @property
    def is_empty(self) -> bool:
        return not (self.custom or self.frozen or self.activations)

    def notes_on_own_dropout(self, features_train: bool) -> list[str]:
        """Return a sentence for each network that has dropout of its own, on whether the plain model includes that."""
        notes = []
        for network in (frozen.runner for frozen in self.frozen.values()):
            layers = module.modules() if (module := module_of(network.function)) else ()
            if rates := sorted({layer.p for layer in layers if isinstance(layer, _DropoutNd) and layer.p}):
                effect = "where the features train, the plain model includes it, and each method comes on top"
                if not features_train:
                    effect = "the plain model includes it only where the features train; frozen ones run in eval mode"
                notes.append(f"{network.name} has dropout of its own, at {', '.join(map(str, rates))}: {effect}")
        return notes

    def built_in_fields(self, method: str, corruption: str) -> tuple[tuple[str, str | float | None], ...]:
        """Return the fields by which a point would name its method and corruption, where those are built-in objects."""
        fields: dict[str, str | float | None] = {}
        by_level = {level: as_built_in(each) for level, each in self.custom.get(method, {}).items() if each is not None}
        if found := next(iter(by_level.values()), None):
            named = {"method": found.method, "parameter": None, "dropout_rate": found.settings.get("rate")}
            if all(each == found._replace(level=level) for level, each in by_level.items()):
                fields = named
            elif len(self.custom[method]) == 1:  # the point's level is then no strength, but a placeholder
                fields = named | {"level": found.level}
        for each in self.custom.get(corruption, {}).values():
            if (found := as_built_in(each)) and found.method == GaussianNoise.method:
                fields |= {"corruption": "", "test_std": found.level}
        return tuple(fields.items())

    def fingerprints(self, designs: dict[str, Design]) -> dict[str, str]:
        """Return a fingerprint of what each network and augmentation does, by which a later command sees a change.

        ``designs`` holds the ``examples`` under each of the run's feature maps. Augmentations are tried on the CPU,
        because the random numbers of a GPU depend on its model.
        """
        by_label = {f"activation {name}": function_fingerprint(each) for name, each in self.activations.items()}
        for features, design in designs.items():
            device = design.x.device.type
            if (frozen := self.frozen.get(features)) is not None and frozen.network is not None:
                by_label[features] = frozen.network.fingerprint(design.x.to_dense(), frozen.form)
                # One sample is enough for a pretrained encoder, whose settings come with its weights.
                rows = design.x[:1] if isinstance(frozen, Pretrained) else design.x[:]
                by_label[f"{features} settings on {device}"] = frozen.network.settings_fingerprint(rows, frozen.form)
            on_cpu = replace(design, x=design.x.to(CPU), features=design.features.to(CPU))
            for name, by_strength in self.custom.items():
                for level, augmentation in by_strength.items():
                    label = f"{name} at {level:g} with {features} on cpu"
                    by_label[label] = _augmentation_fingerprint(on_cpu, augmentation)
        return by_label
