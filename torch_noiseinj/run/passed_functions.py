"""From the activations and the teacher that a caller passes to ``compare`` to the keys that stand for them in a run."""

import types
from collections.abc import Mapping
from typing import Any

from torch_noiseinj._util.trees import merged
from torch_noiseinj.config.files import defaults
from torch_noiseinj.data.synthetic import FUNCTION, Synthetic
from torch_noiseinj.run.passed_samples import Keys, MakeSource
from torch_noiseinj.teacher import Teacher


def _dotted_name(function: Any) -> str:
    """Return the name under which a run records a user's function: its module and its name, as a command has it."""
    named = function if isinstance(function, types.FunctionType | types.BuiltinFunctionType | type) else type(function)
    return f"{named.__module__ or 'user'}.{named.__name__}"


def named_activations(activation: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return the value of the key ``activation`` for names, functions or a list of both, and the functions by name.

    Different functions with one name, such as two lambdas, are numbered.
    """
    names, functions = [], dict[str, Any]()
    for choice in activation if isinstance(activation, list | tuple) else [activation]:
        name = choice
        if callable(choice):
            name = _dotted_name(choice)
            name = f"{name} {len(functions) + 1}" if name in functions else name
            functions[name] = choice
        names.append(name)
    return names, functions


def synthetic_source(teacher: Any) -> tuple[Keys, MakeSource]:
    """Return the keys of the synthetic problem with this teacher, and a function that makes its data source.

    ``teacher`` is a name, a function, a ``Teacher``, or a dict of the keys ``teacher.*``, in which ``function`` may be
    any of the last two.
    """
    if isinstance(teacher, Mapping):
        keys = dict(teacher)
    else:
        keys = {"name": teacher} if isinstance(teacher, str) else {"function": teacher}
    passed = None
    if callable(function := keys.get("function")):
        passed = function if isinstance(function, Teacher) else Teacher(function)
        keys = {"flip_prob": passed.flip_prob, "noise_std": passed.noise_std} | keys | _keys_of(passed)
    elif function is not None:
        keys.setdefault("name", FUNCTION)
    return merged(defaults(), {"teacher": keys}), lambda options: Synthetic(options, passed)


def _keys_of(teacher: Teacher) -> Keys:
    """Return the keys ``teacher.name`` and ``teacher.function`` that stand for a ``Teacher``."""
    if type(teacher) is not Teacher:
        return {"name": FUNCTION, "function": _dotted_name(teacher)}
    if teacher.function is None:
        return {"name": teacher.name, "function": None}
    return {"name": FUNCTION, "function": _dotted_name(teacher.function)}
