"""How a saved model averages over copies of its input, and how it gets its augmentation back after loading."""

from typing import Any, Self

import torch
from pydantic import Field

from torch_noiseinj._util.instantiation import import_function, instantiate, targets_in, unnamed_targets
from torch_noiseinj._util.schema import Model
from torch_noiseinj.augment import Augmentation, make_augmentation
from torch_noiseinj.augment.family import family_of
from torch_noiseinj.augment.own_draws import Calls
from torch_noiseinj.features import FeatureMap
from torch_noiseinj.features.frozen import form_as_json, form_from_json
from torch_noiseinj.features.network import made_up_rows, responses_agree, thinned
from torch_noiseinj.fit.averaging.by_contents import Averaging
from torch_noiseinj.samples.batches import Form

_PROBE_COPIES = 4  # of each made-up sample, by whose mean features a user's augmentation is recognised


class BuiltIn(Model):
    """One of the package's own methods, as ``make_augmentation`` builds it."""

    method: str
    level: float
    settings: dict[str, Any] = {}

    def made(self) -> Augmentation:
        augmentation = make_augmentation(self.method, self.level, **self.settings)
        assert augmentation is not None
        return augmentation


class UsersOwn(Model):
    """What a model's file records about a user's augmentation, whose code it cannot hold."""

    name: str  # of the method in its run
    level: float
    recipe: dict[str, Any] = {}  # the configuration that built it, if there was one
    # How each of its parts was called in the fit, as a name in ``Calls``. That decides which random numbers they draw.
    calls: list[str | None]
    response: list[float] | None = None  # some mean features of made-up samples, by which it is recognised

    @property
    def targets(self) -> list[str]:
        """The classes and functions that the recipe imports."""
        return list(dict.fromkeys(targets_in(self.recipe).values()))

    def built(self, given: Any) -> Augmentation:
        """Return the augmentation that the user has ``given`` again: as an object, or by the names of its code.

        If ``given`` has several strengths, the recorded one is taken. Each part of the augmentation is then set to be
        called as it was in the fit, such as on whole batches or on single samples, so that it draws the same random
        numbers.
        """
        if isinstance(given, str | list):
            given = self._imported([given] if isinstance(given, str) else given)
        members = family_of(given).members  # the augmentation at each of its strengths
        augmentation = members.get(self.level, next(iter(members.values())))
        for part, calls in zip(_parts(augmentation), self.calls, strict=False):
            if calls is not None:
                part.batching = Calls[calls]
        return augmentation

    def _imported(self, names: list[str]) -> Any:
        """Build the recipe if ``names`` has all its targets. Without a recipe, import the function of that name."""
        if not self.recipe and len(names) == 1:
            return import_function("augmentation", names[0])
        if unnamed := unnamed_targets(self.recipe, names):
            raise ValueError(
                f"the model's augmentation is made by {', '.join(unnamed.values())}, which was not named. For safety, "
                "it is imported only if you name it as the augmentation"
            )
        return instantiate("augmentation", self.recipe)

    def missing_error(self) -> ValueError:
        """Return the error for predicting without this augmentation, which says how to pass it."""
        problem = f"the saved model averages over copies under your augmentation {self.name}, but does not include it"
        if not self.targets:
            return ValueError(
                f"{problem}. Give it again: load_model(path, augmentation=...), or if it is a function that can be "
                "imported, --augmentation MODULE.FUNCTION"
            )
        options = " ".join(f"--augmentation {target}" for target in self.targets)
        return ValueError(
            f"{problem}, and for safety does not import it by itself. If you trust that code, name it: {options}, or "
            "in Python load_model(path, augmentation=...)"
        )


def _parts(augmentation: Augmentation) -> list[Augmentation]:
    return [part for part in augmentation.modules() if isinstance(part, Augmentation)]


class SavedAveraging(Model):
    """The settings with which a saved model averages its outputs over copies of each input."""

    test_copies: float
    seed: int
    inputs: int  # the length of a training sample's row
    form: tuple[tuple[int, ...], str | None] | None  # of a training sample, as in ``form_as_json``
    # The augmentation is described by one of these two.
    built_in: BuiltIn | None = None
    users_own: UsersOwn | None = None
    own_augmentation: Any = Field(default=None, exclude=True)  # the object of ``UsersOwn``, which a file lacks

    @classmethod
    def of_built_in(cls, averaging: Averaging, inputs: int, method: BuiltIn) -> Self:
        """Describe an ``averaging`` whose augmentation is that built-in ``method``."""
        return cls(**_plain_fields(averaging), inputs=inputs, built_in=method)

    @classmethod
    def of_users_own(
        cls, averaging: Averaging, inputs: int, features: FeatureMap, name: str, level: float, recipe: dict[str, Any]
    ) -> Self:
        """Describe an ``averaging`` under a user's augmentation, which ``recipe`` builds unless that is empty.

        The file cannot hold the user's code. So it records the code's *response*, a few mean features of made-up
        samples, by which the code is recognised when the user gives it again. If two responses differ, the seed does
        not control the augmentation, and none is recorded.
        """
        first, second = _response(averaging, inputs, features), _response(averaging, inputs, features)
        response = first if first == second else None
        calls = [None if part.batching is None else part.batching.name for part in _parts(averaging.augmentation)]
        record = UsersOwn(name=name, level=level, recipe=recipe, calls=calls, response=response)
        return cls(**_plain_fields(averaging), inputs=inputs, users_own=record, own_augmentation=averaging.augmentation)

    def restored(self) -> Averaging:
        """Return the averaging that these settings describe. If its augmentation is missing, raise ``ValueError``."""
        if self.users_own is not None and self.own_augmentation is None:
            raise self.users_own.missing_error()
        augmentation = self.own_augmentation if self.built_in is None else self.built_in.made()
        form = None if self.form is None else form_from_json(self.form)
        return Averaging(augmentation, self.test_copies, self.seed, form)

    def with_augmentation(self, given: Any, features: FeatureMap) -> Self:
        """Return these settings with the user's augmentation attached, after checking that it is the one from the fit.

        The check compares the mean features of some made-up samples with the ``response`` that was recorded then.
        """
        if (record := self.users_own) is None:
            raise ValueError("this model includes its augmentation, which is a built-in method, and takes no other")
        attached = self.model_copy(update={"own_augmentation": record.built(given)})
        if record.response is not None:
            response = _probe(attached.restored(), self.inputs, features)
            if not responses_agree(response, record.response):
                raise ValueError(
                    f"the augmentation {attached.own_augmentation.title} makes other copies than {record.name} "
                    "did when the model was fitted. Build it with the same settings as then, or fit the model again"
                )
        return attached


def _plain_fields(averaging: Averaging) -> dict[str, Any]:
    form = None if averaging.form is None else form_as_json(averaging.form)
    return {"test_copies": averaging.test_copies, "seed": averaging.seed, "form": form}


def _probe(averaging: Averaging, inputs: int, features: FeatureMap) -> list[float]:
    """Return a few features of made-up samples, averaged over some copies. They reveal no real sample."""
    rows = made_up_rows(averaging.form or Form((inputs,), torch.float64))
    return thinned(averaging._replace(test_copies=_PROBE_COPIES).features(features, rows).to_dense())


def _response(averaging: Averaging, inputs: int, features: FeatureMap) -> list[float] | None:
    """Return the result of ``_probe``, or ``None`` if the user's code fails on the made-up samples."""
    try:
        return _probe(averaging, inputs, features)
    except Exception:  # a user's code may refuse made-up inputs in any way
        return None
