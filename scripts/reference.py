"""Write the manual's references of the keys and of the Python interface. A test checks that they are current."""

import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch_noiseinj as ni
from torch_noiseinj.config.reference import key_references

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
_GENERATED = "<!-- scripts/reference.py writes this page from {}. Change it there. -->"
_KEYS_INTRODUCTION = """\
Set a key as `noiseinj KEY=VALUE`, or pass it to `ni.compare` as an argument. `noiseinj keys` prints this page, and
[Commands and sweeps](../how-to/commands.md) explains the syntax.

A key that is marked ▸ takes one value or a list, and a numeric one also a grid such as `log:1e-4:1:5`. Where a second
default is given, it holds on real data."""
_PYTHON_INTRODUCTION = """\
These are all the public names, with `import torch_noiseinj as ni`. The estimators can also be imported from
`torch_noiseinj.estimator`. All other modules are internal.
[Using Python](../how-to/python.md) has examples."""
# A class's other methods are internal, or come from PyTorch or scikit-learn.
_MEMBERS = {
    "Augmentation": "draw perturb",
    "AugmentedLogisticClassifier": "fit predict_proba",
    "FrozenFeatures": "pretrained features forward",
    "RandomFeatures": "features forward",
    "Result": "recommendation best measurements plot to_latex to_markdown",
    "SavedModel": "predict predict_proba predict_frame network save",
}


def keys_page() -> str:
    lines = ["# Keys", "", _GENERATED.format("the comments in conf/config.yaml"), "", _KEYS_INTRODUCTION]
    for section, references in itertools.groupby(key_references(), lambda reference: reference.section):
        lines += ["", f"## {section}", "", "| key | default | meaning |", "|---|---|---|"]
        for each in references:
            default = f"`{each.default}`" + (each.on_real_data and f"; `{each.on_real_data}`")
            lines.append(f"| `{each.key}`{' ▸' * each.takes_a_list} | {default} | {each.meaning} |")
    return "\n".join(lines) + "\n"


def _signature(name: str, function: Any) -> str:
    """Return a block of code with a function's parameters and their defaults, but without their types."""
    empty = inspect.Parameter.empty
    parameters = [each.replace(annotation=empty) for each in inspect.signature(function).parameters.values()]
    text = name + str(inspect.Signature([each for each in parameters if each.name != "self"]))
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def _markdown(documented: Any) -> str:
    """Return an object's docstring as Markdown: its arguments become a list, and its indented formulas stay code."""
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises):\n", inspect.getdoc(documented) or "", flags=re.M)
    for heading, entries in zip(sections[::2], sections[1::2], strict=True):
        entries = re.sub(r"^ {8}", "  ", entries, flags=re.M)
        entries = re.sub(
            r"^ {4}([\w, *]+):", lambda match: f"- `{match[1].replace(', ', '`, `')}`:", entries, flags=re.M
        )
        text += f"{heading.replace('Args', 'Arguments')}:\n\n{re.sub(r'(?m)^ {4}', '', entries)}"
    return text.replace("``", "`").strip()


def _members(kind: type) -> Iterator[str]:
    """Yield the paragraphs for those methods and properties of a class that users call."""
    for name in _MEMBERS.get(kind.__name__, "").split():
        member = getattr(kind, name)
        yield f"### `{kind.__name__}.{name}`"
        if not isinstance(member, property | functools.cached_property):
            yield _signature(name, member)
        yield _markdown(member)


def _entries(module: ModuleType, prefix: str) -> Iterator[str]:
    """Yield the paragraphs for each of a module's public names: first the functions, and then the classes."""
    public = {name: value for name in module.__all__ if not inspect.ismodule(value := getattr(module, name))}
    first_with_text: dict[str, str] = {}
    for name, value in sorted(public.items(), key=lambda item: inspect.isclass(item[1])):
        yield f"## `{prefix}.{name}`"
        is_class = inspect.isclass(value)
        is_made_by_users = not is_class or not issubclass(value, (Exception, ni.Result, ni.SavedModel))
        if is_made_by_users:
            yield _signature(name, value.__init__ if is_class else value)
        first = first_with_text.setdefault(text := _markdown(value), name)
        yield text if first == name else f"`{first}` describes the arguments and the attributes."
        if is_class:
            yield from _members(value)


def python_page() -> str:
    opening = ["# Python interface", _GENERATED.format("the docstrings"), _PYTHON_INTRODUCTION]
    return "\n\n".join([*opening, *_entries(ni, "ni"), *_entries(ni.theory, "ni.theory")]) + "\n"


PAGES = {"keys.md": keys_page, "python.md": python_page}

if __name__ == "__main__":
    for file_name, make_page in PAGES.items():
        (FOLDER / file_name).write_text(make_page(), encoding="utf-8")
