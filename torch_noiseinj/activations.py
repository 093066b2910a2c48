"""Activations, each beside what is known exactly about it under Gaussian noise."""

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
from torch_noiseinj._util.user_code import on_a_working_device
from torch_noiseinj.config.choices import choices_of

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Activation:
    """An elementwise function σ.

    ``expansion(h, s)`` yields the mean and the variance of σ(h + s·v) for v ~ N(0, 1), and then its
    coefficients on the orthonormal Hermite polynomials of order 1, 2, ...; without it they come from
    quadrature. ``known_shape`` is what ``quadrature.survey`` would find. ``ternary`` says that the
    values are -1, 0 or 1, so that low precision holds them exactly. ``in_place`` saves the fits a large
    allocation.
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
        """σ(h), for an ``h`` that is not needed again."""
        return (self.in_place or self.function)(h)

    @functools.cached_property
    def _shape(self) -> tuple[tuple[float, ...], float]:
        return self.known_shape or survey(self.function)

    @property
    def breaks(self) -> tuple[float, ...]:
        """Where σ has a kink or a jump."""
        return self._shape[0]

    @property
    def spacing(self) -> float:
        """A grid spacing that resolves σ between its breaks."""
        return self._shape[1]

    def cuts(self, h: Tensor, s: Tensor) -> Tensor:
        """The values of v, along a new last axis, at which σ(h + s·v) breaks."""
        s = torch.where(s == 0, 1e-300, s)
        return (h.new_tensor(self.breaks) - h[..., None]) / s[..., None]

    def sample(self, h: Tensor, s: Tensor, spacing: float = math.inf) -> tuple[Tensor, Tensor, Tensor]:
        """σ(h + s·v) at the nodes of a rule for v, then the nodes and the weights."""
        spacing = min(spacing, self.spacing / max(float(s.max()), 1e-300))
        nodes, weights = normal_rule(spacing, self.cuts(h, s))
        return self(h[..., None] + s[..., None] * nodes), nodes, weights

    def smoothed(self, h: Tensor, s: Tensor) -> Tensor:
        """E σ(h + s·v) for v ~ N(0, 1)."""
        if self.expansion is not None:
            return next(self.expansion(h, s))
        if not self.breaks and not s.any():
            return self(h)
        pieces = zip(h.flatten().split(4096), s.expand_as(h).flatten().split(4096), strict=True)
        samples = (self.sample(*piece) for piece in pieces)
        return torch.cat([(values * weights).sum(-1) for values, _, weights in samples]).view_as(h)


def hermite_functions(v: Tensor, envelope: Tensor) -> Iterator[Tensor]:
    """Yield envelope·He_m(v)/√m! for m = 0, 1, ..."""
    previous, current = torch.zeros_like(envelope), envelope
    for order in itertools.count():
        yield current
        following = (v * current).sub_(previous, alpha=math.sqrt(order)).div_(math.sqrt(order + 1))
        previous, current = current, following


def _standardised(h: Tensor, s: Tensor) -> Tensor:
    return (h / s.clamp(min=1e-300)).clamp(-37, 37)


def _step_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    a = _standardised(h, s)
    above = ndtr(a)
    yield above
    yield above * ndtr(-a)
    for order, term in enumerate(hermite_functions(-a, normal_density(a)), 1):
        yield term / math.sqrt(order)


def _sign_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    step = _step_expansion(h, s)
    yield 2 * next(step) - 1
    yield 4 * next(step)
    yield from (2 * term for term in step)


def _relu_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    a = _standardised(h, s)
    above, density = ndtr(a), normal_density(a)
    yield h * above + s * density
    below = ndtr(-a)
    yield s * s * (above + a * a * above * below + a * density * (below - above) - density**2).clamp(min=0)
    yield s * above
    for order, term in enumerate(hermite_functions(-a, s * density), 2):
        yield term / math.sqrt(order * (order - 1))


def _identity_expansion(h: Tensor, s: Tensor) -> Iterator[Tensor]:
    yield from (h, (s * s).expand_as(h), s.expand_as(h))
    yield from itertools.repeat(torch.zeros_like(h))


def _sign_in_place(h: Tensor) -> Tensor:
    return h.sign_()


def _step(h: Tensor) -> Tensor:
    return torch.sign(h).clamp(min=0)


def _softplus(h: Tensor) -> Tensor:
    return torch.nn.functional.softplus(h, threshold=40)  # the default threshold leaves a jump of 2e-9


def _identity(h: Tensor) -> Tensor:
    return h


_BROKEN_LINE = ((0.0,), math.inf)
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
    """Call a module with its parameters on the device and in the dtype of ``h``. The module stays as it is."""
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    moved = {name: each.to(h) for name, each in tensors if each.is_floating_point()}
    return functional_call(module, moved, h) if moved else module(h)


def _call_on_copy(function: Callable[[Tensor], Any], h: Tensor) -> Tensor:
    """A user's function may work in place, or only on some device."""
    call = functools.partial(_in_dtype_of, function) if isinstance(function, nn.Module) else function
    values = torch.as_tensor(on_a_working_device(call, h), dtype=h.dtype, device=h.device)
    if values.shape != h.shape:
        raise ValueError(f"activation must work elementwise, but it turned {h.shape} into {values.shape}")
    return values


def unwrapped(activation: Activation) -> Callable[[Tensor], Any]:
    """The function as the user gave it."""
    function = activation.function
    return function.args[0] if isinstance(function, functools.partial) else function


def get_activation(activation: str | Function) -> Activation:
    """Look up a name, or wrap an elementwise function of tensors."""
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, type):
        raise ValueError(f"activation is a class; pass an instance, {activation.__name__}()")
    if callable(activation):
        name = getattr(activation, "__name__", type(activation).__name__)
        return Activation(name, functools.partial(_call_on_copy, activation))
    check_choice("activation", activation, ACTIVATIONS)
    return ACTIVATIONS[activation]
