"""Running a user's module or function as a frozen network, and leaving it as it was found."""

import collections
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import check_count
from torch_noiseinj._util.devices import full_precision, is_present
from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj._util.modules import device_of, dtype_of, in_mode, module_of, name_of, seeded
from torch_noiseinj._util.user_code import Caller
from torch_noiseinj.augment.layers import LayerDraw
from torch_noiseinj.features.cache import FeatureCache
from torch_noiseinj.features.copies import DeviceCopies
from torch_noiseinj.features.fingerprint import behaviour, state_hash
from torch_noiseinj.features.hooks import perturbing
from torch_noiseinj.samples.batches import Form, are_byte_images, as_images, as_rows, text_rows

BATCH_SIZE = 128
_PROBE_ROWS = 8  # the number of samples on which a network is tried out
_RESPONSE_SIZE = 64  # the most numbers that a saved model keeps to recognise its network
_RESPONSE_TOLERANCE = 0.01  # relative; a GPU may round convolutions to three digits


def is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether two tensors have the same shape, and agree to about half of the digits that ``dtype`` has.

    The tolerance is relative to the largest entry of ``expected``. NaN equals NaN.
    """
    tolerance = torch.finfo(dtype).eps ** 0.5 * float(expected.nan_to_num().abs().max())
    if actual.shape != expected.shape:
        return False
    return torch.allclose(actual.to(expected), expected, rtol=0, atol=tolerance, equal_nan=True)


def made_up_rows(form: Form) -> Tensor:
    """Return two fixed, artificial samples of the given ``form``, as flat rows."""
    if form.is_text:
        return text_rows(["The first of 2 texts.", "Is this another, longer one?"])
    rows = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (2, math.prod(form.shape))))
    if form.is_bytes:
        return rows.abs()  # pixels lie in [0, 1]
    if not form.is_continuous:
        return rows.abs().round()  # 0 and 1 are always valid IDs of tokens
    return rows


def thinned(features: Tensor) -> list[float]:
    """Return a few evenly spaced entries of ``features``, as the response that a saved model keeps."""
    stride = math.ceil(features.numel() / _RESPONSE_SIZE)
    return features.flatten()[::stride].double().tolist()


def responses_agree(actual: list[float] | None, expected: list[float]) -> bool:
    """Return whether a response of the user's code is close to the one that a saved model has kept."""
    if actual is None or len(actual) != len(expected):
        return False
    return bool(np.linalg.norm(np.subtract(actual, expected)) <= _RESPONSE_TOLERANCE * np.linalg.norm(expected))


class Network:
    """Runs a user's module or function in batches, in eval mode and without gradients, and checks its features.

    Its methods take samples as flat ``rows``, with the ``Form`` that turns them back into the batch that the user's
    code expects. ``remembered`` caches features, so make a new ``Network`` whenever the function may have changed.

    Args:
        function: A module or function from a batch of n samples to features of shape (n, k).
        batch_size: The most samples that it gets at once.
        device: Where it runs. By default that is where its inputs are. A module on another device is copied there.
        copies: The cache of such copies, if it should outlive this object.
        caller: What remembers the device and the dtype that the function takes, if that should outlive it.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        batch_size: int = BATCH_SIZE,
        device: torch.device | None = None,
        copies: DeviceCopies | None = None,
        caller: Caller | None = None,
    ) -> None:
        if isinstance(function, type) or not callable(function):
            raise ValueError(
                f"the network must be a module or a function that maps a batch to features, but got {function!r}. If "
                "that is a class, pass an instance of it"
            )
        self.function = function
        self.batch_size = check_count("batch_size", batch_size)
        self.device = device
        self.name = f"the network {name_of(function)}"
        self.caller = caller or Caller(self.name)
        self._copies = copies or DeviceCopies()
        self._on_device: dict[torch.device, Callable[[Any], Any]] = {}
        # By the device, and by whether layers are perturbed, so that copies cannot push the clean features out.
        self._caches = collections.defaultdict[tuple[torch.device, bool], FeatureCache](FeatureCache)

    @property
    def takes_integers(self) -> bool:
        """Whether integer inputs should reach the network as integers, because they may be the IDs of tokens.

        That is so if it has an embedding layer, or has no floating-point weights from which to tell.
        """
        module = module_of(self.function)
        layers = () if module is None else module.modules()
        has_embedding = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        return has_embedding or dtype_of(self.function) is None

    def own_form(self, form: Form) -> Form:
        """Return ``form`` with floats changed to the dtype of the network's weights. Bytes, IDs and text stay."""
        if form.is_continuous and not form.is_bytes:
            return form._replace(dtype=dtype_of(self.function) or form.dtype)
        return form

    def rows_of(self, name: str, x: Any) -> tuple[Tensor, Form]:
        """Return the samples ``x`` as flat rows, and the form in which this network takes them.

        Images given as bytes are scaled to [0, 1] in the rows. Messages call the samples ``name``.
        """
        is_image_encoder = getattr(self.function, "reads", None) == "images"
        samples = as_images(name, x) if is_image_encoder else x
        rows, form = as_rows(name, samples, keeps_integers=self.takes_integers)
        if are_byte_images(x) and not is_image_encoder:
            return rows / 255, form._replace(dtype=torch.uint8)
        return rows, self.own_form(form)

    def _function_on(self, device: torch.device) -> Callable[[Any], Any]:
        """Return the user's function, or a copy of it on ``device`` if its weights are on another one."""
        if device_of(self.function) in (None, device):
            return self.function
        if device not in self._on_device:
            self._on_device[device] = self._copies.on(device, self.function)
        return self._on_device[device]

    def _run_frozen(self, batch: Any, device: torch.device, draws: Sequence[LayerDraw]) -> Any:
        """Call the user's function on ``device``, in eval mode, in full precision and without gradients."""
        function = self._function_on(device)
        module = module_of(function)
        eval_mode = contextlib.nullcontext() if module is None else in_mode(module, training=False)
        with eval_mode, torch.no_grad(), full_precision(device), perturbing(function, draws, len(batch)):
            return function(batch)

    def _raw_output(self, rows: Tensor, form: Form, draws: Sequence[LayerDraw]) -> Any:
        """Turn flat ``rows`` into a batch that the user's function accepts, and return its output unchecked."""
        device = self.device if self.device is not None and is_present(self.device) else rows.device
        if form.is_text:
            return self._run_frozen(form.batch(rows), device, draws)

        def run(inputs: Tensor) -> Any:
            return self._run_frozen(inputs, inputs.device, draws)

        batch = form.batch(rows.to(device))
        return self.caller.on_bytes(run, batch, dtype_of(self.function)) if form.is_bytes else self.caller(run, batch)

    def _checked_features(self, output: Any, samples: int) -> Tensor:
        """Return the network's ``output`` as a tensor, if it is a matrix with a row for each of the samples."""
        features = torch.tensor(output) if isinstance(output, np.ndarray) else output
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != samples or not features.numel():
            actual = f"shape {tuple(features.shape)}" if isinstance(features, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"{self.name} must return features of shape ({samples}, k) for {samples} samples, but returned "
                f"{actual}. Wrap it in a function that pools, flattens or selects from its output"
            )
        return features

    def _batch_features(self, rows: Tensor, form: Form, draws: Sequence[LayerDraw]) -> Tensor:
        """Return the checked features of one batch. A failure of the user's code becomes a ``ValueError``."""
        try:
            output = self._raw_output(rows, form, draws)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, IndexError) as error:
            contents = "texts" if form.is_text else f"shape {(len(rows), *form.shape)} and {form.dtype}"
            raise ValueError(f"{self.name} failed on a batch of {contents}: {error}") from error
        return self._checked_features(output, len(rows))

    def computed(self, rows: Tensor, form: Form, draws: Sequence[LayerDraw] = ()) -> Tensor:
        """Compute the features of ``rows`` batch by batch, without the cache. They are on the device of ``rows``.

        The ``draws`` perturb the network's layers, and have a seed for each row.
        """
        batches = []
        for start in range(0, len(rows), self.batch_size):
            batch = slice(start, start + self.batch_size)
            of_batch = [draw._replace(seeds=draw.seeds[batch]) for draw in draws]
            batches.append(self._batch_features(rows[batch], form, of_batch).to(rows.device))
        if not (features := torch.cat(batches)).isfinite().all():
            raise ValueError(f"{self.name} returned NaN or infinity. Check its weights and the scale of its inputs")
        return features

    def remembered(self, rows: Tensor, form: Form, draws: Sequence[LayerDraw] = ()) -> Tensor:
        """Return the features of ``rows``, in their dtype and on their device, computing only those not seen before."""

        def compute(positions: list[int]) -> Tensor:
            unknown = rows if len(positions) == len(rows) else rows[positions]
            features = self.computed(unknown, form, [draw.of_samples(positions) for draw in draws])
            return features.to(torch.promote_types(features.dtype, torch.float32))

        # The cache tells rows apart only to the precision in which the network gets them.
        seen_as = torch.float32 if form.is_continuous and form.dtype != torch.float64 else torch.float64
        labels = [[(draw.layer, draw.augmentation, seed) for seed in draw.seeds] for draw in draws]
        return self._caches[rows.device, bool(draws)].features(rows.detach().to(seen_as), compute, *labels).to(rows)

    def checked_width(self, rows: Tensor, form: Form) -> int:
        """Return the number of features, after checking that a sample's features depend on that sample alone.

        The network is run on a few ``rows``, and again on half of them. It is refused if the results differ.
        """
        rows = rows[:_PROBE_ROWS]
        half = (len(rows) + 1) // 2
        with seeded(rows.device, 0):
            of_all = self.computed(rows, form)
            of_half = self.computed(rows[:half], form)
        if not is_close(of_half.double(), of_all[:half].double(), dtype_of(self.function) or torch.float32):
            raise ValueError(
                f"{self.name} is random, or depends on the other samples of a batch: it gave the same samples "
                "different features in two calls. If it is a function that calls a module, put that module into eval "
                "mode"
            )
        return of_all.shape[1]

    @property
    def weights_hash(self) -> str | None:
        """A hash of the module's state dict, or ``None`` for a plain function or a module without any state."""
        module = module_of(self.function)
        return state_hash(module) if module is not None and module.state_dict() else None

    def fingerprint(self, rows: Tensor, form: Form) -> str:
        """Return text that identifies the network: a hash of its weights, if it has any.

        Otherwise it is a summary of the features of the first few ``rows``.
        """
        return self.weights_hash or behaviour(self.computed(rows[:_PROBE_ROWS], form))

    def settings_fingerprint(self, rows: Tensor, form: Form) -> str:
        """Return text that changes with settings that are not weights, such as the slope of a LeakyReLU.

        It joins a hash of the module's ``repr`` and a summary of the features of ``rows``. In half precision, those
        differ too much from one GPU to another, and are left out.
        """
        module = module_of(self.function)
        printed = "" if module is None else repr(module)
        without_addresses = re.sub(r"0x[0-9a-f]+", "", printed)
        if dtype_of(self.function) in (torch.float16, torch.bfloat16):
            return short_hash(without_addresses)
        return f"{short_hash(without_addresses)} {behaviour(self.remembered(rows, form))}"

    def response(self, form: Form) -> list[float] | None:
        """Return a few of the network's features of fixed, made-up inputs, or ``None`` if it fails on those.

        A saved model keeps them to recognise the network later, without revealing any real sample.
        """
        rows = made_up_rows(form)
        try:
            return thinned(self.computed(rows, form))
        except Exception:  # a user's code may refuse made-up inputs in any way
            return None
