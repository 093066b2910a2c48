"""The package's own exception and warnings. Bad input is a plain ``ValueError``."""


class NumericalError(RuntimeError):
    """A computation could not reach a trustworthy answer. The message says what to change."""


class NumericalWarning(UserWarning):
    """A computation needed more precision or more steps than it was given."""


class AssumptionWarning(UserWarning):
    """A setting lies outside the assumptions of the theory."""
