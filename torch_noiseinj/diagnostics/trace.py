"""What the diagnostics return, and a trial stores."""

from pydantic import FiniteFloat

from torch_noiseinj._util.schema import Model


class Trace(Model):
    """A curve that one trial measured and predicted."""

    x: list[FiniteFloat]
    measured: list[FiniteFloat]
    predicted: list[float]  # NaN or missing at the end where the theory has no prediction
    closed_form: FiniteFloat | None = None  # for an SGD curve: the error of the exact minimiser
    tails: FiniteFloat | None = None  # in formats 1 to 3: the share of the outputs' variance that is at outliers
