"""The base class of the validated settings and records."""

import pydantic


class Model(pydantic.BaseModel):
    """A pydantic model that cannot be changed, refuses unknown fields, and writes infinity to JSON as text."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


def unknown_fields(error: pydantic.ValidationError) -> list[str]:
    """Return the dotted names of the fields that a validation refused because the model does not have them."""
    return [".".join(map(str, problem["loc"])) for problem in error.errors() if problem["type"] == "extra_forbidden"]
