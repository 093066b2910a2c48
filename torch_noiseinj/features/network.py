"""Running a user's module or function as a frozen network, and leaving it as it was found."""

import collections
import contextlib
import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj._util.checks import check_count
from torch_noiseinj._util.devices import is_present
from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj._util.modules import device_of, dtype_of, in_mode, module_of, name_of, seeded
from torch_noiseinj._util.user_code import on_a_working_device, on_bytes
from torch_noiseinj.features.copies import DeviceCopies
from torch_noiseinj.features.fingerprint import behaviour, state_hash
from torch_noiseinj.samples.batches import Form, are_byte_images, as_images, as_rows, text_rows

BATCH_SIZE = 128
REMEMBERED_BYTES = 2**29
_PROBE_ROWS = 8
_RESPONSE_SIZE = 64  # numbers
_RESPONSE_TOLERANCE = 0.01  # relative; a GPU may round convolutions to three digits


def is_close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    reach = torch.finfo(dtype).eps ** 0.5 * float(expected.nan_to_num().abs().max())
    return found.shape == expected.shape and torch.allclose(found.to(expected), expected, 0, reach, equal_nan=True)


class Network:
    """It remembers features by the contents of their inputs, so a sample or a copy that comes again costs nothing.

    So make a new one whenever the function may have changed.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        batch_size: int = BATCH_SIZE,
        device: torch.device | None = None,
        copies: DeviceCopies | None = None,
    ) -> None:
        """It runs on ``device`` if there is one, and else where its inputs are. A module elsewhere is copied there."""
        if isinstance(function, type) or not callable(function):
            raise ValueError(f"the network must be a module or a function, from a batch to features; got {function!r}")
        self.function, self.batch_size, self.device = function, check_count("batch_size", batch_size), device
        self.name = f"the network {name_of(function)}"
        self._copies = copies or DeviceCopies()
        self._on_device: dict[torch.device, Callable[[Any], Any]] = {}
        self._memory: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()

    @property
    def takes_integers(self) -> bool:
        """Whether whole numbers may be IDs of tokens."""
        module = module_of(self.function)
        embeds = module is not None and any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
        return embeds or dtype_of(self.function) is None

    def own_form(self, form: Form) -> Form:
        return (
            form._replace(dtype=dtype_of(self.function) or form.dtype)
            if form.is_continuous and not form.is_bytes
            else form
        )

    def rows_of(self, name: str, x: Any) -> tuple[Tensor, Form]:
        is_encoder = getattr(self.function, "reads", None) == "images"
        rows, form = as_rows(name, as_images(name, x) if is_encoder else x, keeps_integers=self.takes_integers)
        if are_byte_images(x) and not is_encoder:
            return rows / 255, form._replace(dtype=torch.uint8)
        return rows, self.own_form(form)

    def _on(self, device: torch.device) -> Callable[[Any], Any]:
        if device_of(self.function) in (None, device):
            return self.function
        if device not in self._on_device:
            self._on_device[device] = self._copies.on(device, self.function)
        return self._on_device[device]

    def _run(self, batch: Any, device: torch.device) -> Any:
        function = self._on(device)
        module = module_of(function)
        with contextlib.nullcontext() if module is None else in_mode(module, training=False), torch.no_grad():
            return function(batch)

    def _output(self, rows: Tensor, form: Form) -> Any:
        device = self.device if self.device is not None and is_present(self.device) else rows.device
        if form.is_text:
            return self._run(form.batch(rows), device)
        batch = form.batch(rows.to(device))
        if form.is_bytes:
            return on_bytes(lambda given: self._run(given, given.device), batch, dtype_of(self.function))
        return on_a_working_device(lambda given: self._run(given, given.device), batch)

    def _call(self, rows: Tensor, form: Form) -> Tensor:
        try:
            found = self._output(rows, form)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, IndexError) as error:
            given = "texts" if form.is_text else f"shape {(len(rows), *form.shape)} and {form.dtype}"
            raise ValueError(f"{self.name} failed on a batch of {given}: {error}") from error
        found = torch.tensor(found) if isinstance(found, np.ndarray) else found
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != len(rows) or not found.numel():
            what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise ValueError(
                f"{self.name} must return features of shape ({len(rows)}, k) for {len(rows)} samples, but returned "
                f"{what}. Pool, flatten or pick from its output"
            )
        if not found.isfinite().all():
            raise ValueError(f"{self.name} returned NaN or infinity")
        return found

    def computed(self, rows: Tensor, form: Form) -> Tensor:
        return torch.cat([self._call(part, form).to(rows.device) for part in rows.split(self.batch_size)])

    def remembered(self, rows: Tensor, form: Form) -> Tensor:
        """As ``computed``, in the dtype of ``rows``."""
        exact = torch.float32 if form.is_continuous and form.dtype != torch.float64 else torch.float64
        keys = [hashlib.sha256(row).digest() for row in rows.to("cpu", exact).contiguous().numpy()]
        new = {key: index for index, key in enumerate(keys) if key not in self._memory}
        if new:
            found = self.computed(rows[list(new.values())], form)
            found = found.to("cpu", torch.promote_types(found.dtype, torch.float32))
            self._memory.update(zip(new, map(np.copy, found.numpy()), strict=True))
        result = np.stack([self._memory[key] for key in keys])
        for key in keys:
            self._memory.move_to_end(key)
        for _ in range(len(self._memory) - REMEMBERED_BYTES // (result[0].nbytes + 300)):
            self._memory.popitem(last=False)
        return torch.from_numpy(result).to(rows)

    def checked_width(self, rows: Tensor, form: Form) -> int:
        """The number of features, once a few ``rows`` have shown that each sample's are its own."""
        rows = rows[:_PROBE_ROWS]
        half = (len(rows) + 1) // 2
        with seeded(rows.device, 0):
            whole, part = self._call(rows, form), self._call(rows[:half], form)
        if not is_close(part.double(), whole[:half].double(), dtype_of(self.function) or torch.float32):
            raise ValueError(
                f"{self.name} is random, or depends on the other samples of a batch. If a function calls a module, "
                "put that into eval mode"
            )
        return whole.shape[1]

    @property
    def weights_hash(self) -> str | None:
        module = module_of(self.function)
        return state_hash(module) if module is not None and module.state_dict() else None

    def fingerprint(self, rows: Tensor, form: Form) -> str:
        """Its weights; or without any, what it makes of the first ``rows``."""
        return self.weights_hash or behaviour(self._call(rows[:_PROBE_ROWS], form))

    def settings_fingerprint(self, rows: Tensor, form: Form) -> str:
        """What its weights do not show, such as the slope of a LeakyReLU: how it prints, and what it computes."""
        module = module_of(self.function)
        printed = re.sub(r"0x[0-9a-f]+", "", "" if module is None else repr(module))  # without addresses
        return f"{short_hash(printed)} {behaviour(self.remembered(rows, form))}"

    def response(self, form: Form) -> list[float] | None:
        """Some of its features of fixed inputs, which reveal no sample; or ``None`` if it fails on those."""
        if form.is_text:
            rows = text_rows(["The first of 2 texts.", "Is this another, longer one?"])
        else:
            rows = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (2, int(np.prod(form.shape)))))
            if form.is_bytes or not form.is_continuous:  # pixels lie in [0, 1], and 0 and 1 are always valid IDs
                rows = rows.abs() if form.is_bytes else rows.abs().round()
        try:
            features = self._call(rows, form).flatten()
        except Exception:  # a user's code may refuse made-up inputs in any way
            return None
        return features[:: -(-len(features) // _RESPONSE_SIZE)].double().tolist()

    def responds_with(self, expected: list[float], form: Form) -> bool:
        found = self.response(form)
        if found is None or len(found) != len(expected):
            return False
        return bool(np.linalg.norm(np.subtract(found, expected)) <= _RESPONSE_TOLERANCE * np.linalg.norm(expected))
