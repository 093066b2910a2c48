"""The package's own exceptions and warnings. Bad input is a plain ``ValueError``."""


class NumericalError(RuntimeError):
    """A computation could not reach a trustworthy answer. The message says what to change."""


class NewerFormatError(ValueError):
    """A stored file holds something that this release does not know, so a newer release may have written it.

    Code that repairs or replaces damaged files must not do so for this error. ``where`` names the file, and ``what``
    says what is unknown in it.
    """

    def __init__(self, where: object, what: str) -> None:
        super().__init__(where, what)

    def __str__(self) -> str:
        where, what = self.args
        return (
            f"{where} has {what}, so it may be from a newer torch_noiseinj; upgrade the package to open it. The file "
            "was not changed"
        )


class TooLargeForMemoryError(MemoryError):
    """Work was refused before it began, because it cannot fit in memory. The message says what to lower."""


class NumericalWarning(UserWarning):
    """A computation needed more precision or more steps than it was given."""


class AssumptionWarning(UserWarning):
    """A setting lies outside the assumptions of the theory."""
