"""The reference of the keys, read from the comments in ``conf/config.yaml`` and from the keys' declarations."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_noiseinj._util.trees import flatten
from torch_noiseinj.config.declared import KEYS
from torch_noiseinj.config.files import CONF, default_keys, default_of, defaults
from torch_noiseinj.config.key import Swept

_KEY_LINE = re.compile(r"( *)(\w+):(.*)")
_HEADING_LINE = re.compile(r" *## (.*)")
_COMMENT_LINE = re.compile(r" *#+ (.*)")


class KeyReference(NamedTuple):
    """What a user needs to know of one key."""

    section: str
    key: str
    meaning: str
    default: str  # as it is typed
    on_real_data: str  # the default for a table, if that is another one
    takes_a_list: bool


def typed(value: Any) -> str:
    """Return a key's value as it is typed in a command."""
    if isinstance(value, list):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def _commented_keys(file: str, section: str = "", group: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield the section, the dotted name and the comment of each key in a file of ``conf/`` that has a comment.

    A comment with ``##`` starts a section. For a file that holds the keys of one group, pass its section and name.
    """
    comment: list[str] = []  # the lines of comment since the last key or heading
    is_file_of_group = bool(group)
    for line in (CONF / file).read_text(encoding="utf-8").splitlines():
        if heading := _HEADING_LINE.fullmatch(line):
            section, comment = heading[1], []
        elif note := _COMMENT_LINE.fullmatch(line):
            comment.append(note[1])
        elif key := _KEY_LINE.fullmatch(line):
            indent, name, value = key.groups()
            if not value:  # a line such as "tuning:" opens a group, whose keys are indented
                group = name
            elif comment:
                dotted_name = f"{group}.{name}" if indent or is_file_of_group else name
                yield section, dotted_name, " ".join(comment)
            comment = []


def _file_choices() -> list[KeyReference]:
    """Return the keys that choose a file from a folder of ``conf/``."""
    meanings = {
        ("experiment", "null"): "A ready-made set of keys",
        ("data", "synthetic"): "Where the samples come from",
        ("teacher", "sign"): "The function that labels synthetic data. `sign` gives classes, and a `function` can",
    }
    references = []
    for (group, default), meaning in meanings.items():
        names = ", ".join(f"`{path.stem}`" for path in sorted(CONF.glob(f"{group}/*.yaml")))
        references.append(KeyReference("Choosing a kind of run", group, f"{meaning}: {names}.", default, "", False))
    return references


def key_references() -> list[KeyReference]:
    """Return every key that a user can set, section by section."""
    strength_names = defaults()["tuning"]  # which has a list of candidates for each kind of strength
    for_a_table, references = flatten(default_keys("table")), _file_choices()
    keys = [*_commented_keys("config.yaml"), *_commented_keys("teacher/sign.yaml", "Synthetic data", "teacher")]
    sections = list(dict.fromkeys(section for section, _, _ in keys))
    for section, key, meaning in sorted(keys, key=lambda each: sections.index(each[0])):
        group, _, name = key.partition(".")
        is_strength = name in strength_names and group not in KEYS  # such as noise.std, but not tuning.std
        takes_a_list = is_strength or key == "methods" or isinstance(KEYS.get(key), Swept)
        default, real = default_of(key), for_a_table.get(key)
        on_real_data = "" if real in (default, None) else typed(real)
        references.append(KeyReference(section, key, meaning, typed(default), on_real_data, takes_a_list))
    return references
