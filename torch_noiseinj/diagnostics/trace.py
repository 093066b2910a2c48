"""What the diagnostics return, and a trial stores."""

from pydantic import FiniteFloat

from torch_noiseinj._util.schema import Model


class Trace(Model):
    """A curve that one trial measured and predicted."""

    x: list[FiniteFloat]
    measured: list[FiniteFloat]
    predicted: list[float]  # empty if the theory has no prediction
    closed_form: FiniteFloat | None = None  # for an SGD curve: the error of the exact minimiser
    tails: FiniteFloat | None = None  # for a learning curve: the share of the outputs' variance that is at outliers
