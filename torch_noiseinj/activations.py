"""The activations, each beside what is known exactly about it under Gaussian noise.

Throughout, σ is an activation, h a clean pre-activation, s the standard deviation of the noise on h, and v a standard
normal number. So a noisy feature is σ(h + s·v). Pickled models refer to the private functions here by their names.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.special import ndtr

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.quadrature import normal_density, normal_rule, survey
from torch_noiseinj._util.user_code import Caller
from torch_noiseinj.config.choices import choices_of

Function = Callable[[Tensor], Tensor]

_LEAST_STD = 1e-300  # stands in for noise of the std 0, where a formula divides by it
_MOST_DEVIATIONS = 37  # a little further out, the normal density and its tail underflow in float64
_CHUNK_SIZE = 4096  # pre-activations that are integrated at once, which bounds the memory for their nodes


@dataclass(frozen=True)
class Activation:
    """An elementwise function σ, with optional facts about it that make the fits and the theory faster.

    Attributes:
        known_shape: The positions of its kinks and jumps, and a spacing of quadrature nodes that resolves it between
            them. If this is ``None``, ``quadrature.survey`` finds both.
        expansion: A function of (h, s) that describes σ(h + s·v) for a standard normal v, in closed form. It yields the
            mean, the variance, and then the coefficients on the orthonormal Hermite polynomials of order 1, 2, and so
            on. If this is ``None``, they are integrated numerically.
        ternary: Whether its values are only -1, 0 or 1, so that a low precision holds them exactly.
        in_place: A version of the function that overwrites its argument, which saves the fits a large allocation.
    """

    name: str
    function: Function
    known_shape: tuple[tuple[float, ...], float] | None = None
    expansion: Callable[[Tensor, Tensor], Iterator[Tensor]] | None = None
    ternary: bool = False
    in_place: Function | None = None

    def __call__(self, h: Tensor) -> Tensor:
        return self.function(h)

    def overwriting(self, h: Tensor) -> Tensor:
        """Apply the activation to ``h``, in place if it can. The caller must not use ``h`` afterwards."""
        return (self.in_place or self.function)(h)

    @functools.cached_property
    def _shape(self) -> tuple[tuple[float, ...], float]:
        """The positions of the function's kinks and jumps, and a node spacing for it. If not given, they are found."""
        return self.known_shape or survey(self.function, "activation")

    @property
    def breaks(self) -> tuple[float, ...]:
        """The inputs at which the activation has a kink or a jump."""
        return self._shape[0]

    @property
    def spacing(self) -> float:
        """A spacing of quadrature nodes that resolves the activation between its kinks and jumps."""
        return self._shape[1]

    def cuts(self, h: Tensor, s: Tensor) -> Tensor:
        """Return the values of v at which the activation of h + s·v has a kink or a jump, along a new last axis."""
        s = torch.where(s == 0, _LEAST_STD, s)
        return (h.new_tensor(self.breaks) - h[..., None]) / s[..., None]

    def sample(self, h: Tensor, s: Tensor, spacing: float = math.inf) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluate the activation of h + s·v at quadrature nodes for a standard normal v. Nothing here is random.

        Return the values, the nodes and their weights, each along a new last axis. The weighted sum of the values is
        the activation's mean under noise of the std ``s``. ``spacing`` can ask for closer nodes than it needs itself.
        """
        spacing = min(spacing, self.spacing / max(float(s.max()), _LEAST_STD))
        nodes, weights = normal_rule(spacing, self.cuts(h, s))
        return self(h[..., None] + s[..., None] * nodes), nodes, weights

    def smoothed(self, h: Tensor, s: Tensor) -> Tensor:
        """Return the mean of the activation when Gaussian noise of the std ``s`` is added to its input ``h``."""
        if self.expansion is not None:
            return next(self.expansion(h, s))
        if not self.breaks and not s.any():
            return self(h)
        h_chunks, s_chunks = h.flatten().split(_CHUNK_SIZE), s.expand_as(h).flatten().split(_CHUNK_SIZE)
        means = []
        for h_chunk, s_chunk in zip(h_chunks, s_chunks, strict=True):
            values, _, weights = self.sample(h_chunk, s_chunk)
            means.append((values * weights).sum(-1))
        return torch.cat(means).view_as(h)


def hermite_functions(v: Tensor, envelope: Tensor) -> Iterator[Tensor]:
    """Yield the orthonormal Hermite polynomials He_m(v)/√m! for m = 0, 1, 2, ..., each multiplied by ``envelope``."""
    previous, current = torch.zeros_like(envelope), envelope
    for order in itertools.count():
        yield current
        following = (v * current).sub_(previous, alpha=math.sqrt(order)).div_(math.sqrt(order + 1))
        previous, current = current, following


def _standardised(h: Tensor, s: Tensor) -> Tensor:
    """Return h/s, the distance of ``h`` from 0 in standard deviations ``s``, clamped so that it is always finite."""
    return (h / s.clamp(min=_LEAST_STD)).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)


def _step_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    """Yield the mean, the variance and then the Hermite coefficients of step(h + s·v), for a standard normal v."""
    z = _standardised(h, s)
    positive = ndtr(z)  # the probability that h + s·v > 0
    yield positive
    yield positive * ndtr(-z)
    for order, term in enumerate(hermite_functions(-z, normal_density(z)), 1):
        yield term / math.sqrt(order)


def _sign_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    """Yield the mean, the variance and then the Hermite coefficients of sign(h + s·v), for a standard normal v."""
    step = _step_expansion(h, s)  # sign = 2·step - 1
    yield 2 * next(step) - 1
    yield 4 * next(step)
    yield from (2 * term for term in step)


def _relu_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    """Yield the mean, the variance and then the Hermite coefficients of relu(h + s·v), for a standard normal v."""
    z = _standardised(h, s)
    positive = ndtr(z)  # the probability that h + s·v > 0
    density = normal_density(z)
    yield h * positive + s * density  # the mean
    negative = ndtr(-z)
    variance_at_std_1 = positive + z * z * positive * negative + z * density * (negative - positive) - density**2
    yield s * s * variance_at_std_1.clamp(min=0)
    yield s * positive  # the coefficient of order 1. That of a higher order m is s·φ(z)·He_(m-2)(-z)/√m!
    for order, term in enumerate(hermite_functions(-z, s * density), 2):
        yield term / math.sqrt(order * (order - 1))


def _identity_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    """Yield the mean, the variance and then the Hermite coefficients of h + s·v, for a standard normal v."""
    yield from (h, (s * s).expand_as(h), s.expand_as(h))
    yield from itertools.repeat(torch.zeros_like(h))


def _sign_in_place(h: Tensor) -> Tensor:
    return h.sign_()


def _step(h: Tensor) -> Tensor:
    """Return 1 where ``h`` is above 0, and 0 elsewhere."""
    return torch.sign(h).clamp(min=0)


def _softplus(h: Tensor) -> Tensor:
    return torch.nn.functional.softplus(h, threshold=40)  # the default threshold leaves a jump of 2e-9


def _identity(h: Tensor) -> Tensor:
    return h


# Each ``known_shape`` is (kinks and jumps, node spacing). A straight line sets no limit to the spacing.
_BROKEN_LINE = ((0.0,), math.inf)  # two straight lines that meet, or jump, at 0
ACTIVATIONS: dict[str, Activation] = choices_of("activation")
ACTIVATIONS |= {
    activation.name: activation
    for activation in (
        Activation("relu", torch.relu, _BROKEN_LINE, _relu_expansion, in_place=torch.relu_),
        Activation("sign", torch.sign, _BROKEN_LINE, _sign_expansion, ternary=True, in_place=_sign_in_place),
        Activation("step", _step, _BROKEN_LINE, _step_expansion, ternary=True),
        Activation("tanh", torch.tanh, ((), 0.25), in_place=torch.tanh_),
        Activation("erf", torch.erf, ((), 0.3), in_place=torch.erf_),
        Activation("sigmoid", torch.sigmoid, ((), 0.45), in_place=torch.sigmoid_),
        Activation("softplus", _softplus, ((), 0.45)),
        Activation("gelu", torch.nn.functional.gelu, ((), 0.4)),
        Activation("silu", torch.nn.functional.silu, ((), 0.45)),
        Activation("identity", _identity, ((), math.inf), _identity_expansion),
    )
}


def _in_dtype_of(module: nn.Module, h: Tensor) -> Any:
    """Return ``module(h)``, computed with its parameters cast to the device and dtype of ``h``, without changing it."""
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    moved = {name: tensor.to(h) for name, tensor in tensors if tensor.is_floating_point()}
    return functional_call(module, moved, h) if moved else module(h)


def call_elementwise(caller: Caller, function: Callable[[Tensor], Any], h: Tensor) -> Tensor:
    """Apply a user's ``function`` to a copy of ``h``, and check that it keeps the shape.

    The copy protects ``h`` from a function that works in place, and is moved if the function needs another device.
    The result has the dtype and the device of ``h``.
    """
    call = functools.partial(_in_dtype_of, function) if isinstance(function, nn.Module) else function
    values = torch.as_tensor(caller(call, h), dtype=h.dtype, device=h.device)
    if values.shape != h.shape:
        raise ValueError(
            f"{caller.name} must work elementwise, but it turned a tensor of the shape {tuple(h.shape)} into one of "
            f"the shape {tuple(values.shape)}"
        )
    return values


def _call_on_copy(function: Callable[[Tensor], Any], h: Tensor, caller: Caller | None = None) -> Tensor:
    """Apply a user's activation ``function`` to a copy of ``h``."""
    return call_elementwise(caller or Caller("activation"), function, h)


def unwrapped(activation: Activation) -> Callable[[Tensor], Any]:
    """Return the activation's function or module as the user gave it, before ``get_activation`` wrapped it."""
    function = activation.function
    return function.args[0] if isinstance(function, functools.partial) else function


def get_activation(activation: str | Function) -> Activation:
    """Return the built-in ``Activation`` with this name, or wrap a user's elementwise function of tensors as one."""
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, type):
        raise ValueError(f"activation is a class; pass an instance, {activation.__name__}()")
    if callable(activation):
        name = getattr(activation, "__name__", type(activation).__name__)
        return Activation(name, functools.partial(_call_on_copy, activation, caller=Caller("activation")))
    check_choice("activation", activation, ACTIVATIONS)
    return ACTIVATIONS[activation]
