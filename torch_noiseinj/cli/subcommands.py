"""``noiseinj report``, ``predict`` and ``keys``. Each imports what it needs once its arguments are understood."""

import argparse
import io
import itertools
import sys
import textwrap
from pathlib import Path

from torch_noiseinj._util.printing import forgiving_output


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``noiseinj report``."""
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="folder", help="the folder of a run or a sweep")
    add("--out", type=Path, help="the folder for a merged result (default: the sweep's own, or a new one in runs/)")
    add("--style", choices=["screen", "paper"], help="the style of the figures (default: the run's own)")


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``noiseinj predict``."""
    add = parser.add_argument
    add("model", type=Path, help="model.npz, or the folder of its run")
    add("table", type=Path, metavar="data", help="a table, a file of arrays, an image or a folder of images")
    add("--network", action="append", metavar="TARGET", help="allow the import of this _target_ of the model's network")
    add("--activation", metavar="NAME", help="the dotted name of the model's activation, if it is a function of yours")
    add("--augmentation", action="append", metavar="TARGET", help="allow the import of this _target_ for averaging")
    add("--out", type=Path, help="a new CSV file for the predictions (default: standard output)")
    add("--keep", action="append", default=[], metavar="COLUMN", help="show this input column beside the predictions")
    # Each of the following is a field of ``FileOptions``.
    add("--delimiter", help="what separates the cells: one character, or comma, semicolon, tab, pipe or space")
    add("--decimal", choices=["point", "comma"], help="the decimal mark of numbers")
    add("--encoding", help="the encoding of a text file, such as cp1252")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--multiline", action=argparse.BooleanOptionalAction, help="whether quoted cells may hold line breaks")
    add("--sheet", help="the name of the sheet to read in a spreadsheet")
    add("--date-order", choices=["day_first", "month_first"], help="how to read a date such as 03/04/2020")


def _parser() -> argparse.ArgumentParser:
    """Build the parser for the subcommands."""
    parser = argparse.ArgumentParser(prog="noiseinj")
    commands = parser.add_subparsers(dest="command")
    report = commands.add_parser(
        "report", description="Rebuild the reports of a run or a sweep from the stored trials, or compare several."
    )
    _add_report_arguments(report)
    predict = commands.add_parser(
        "predict", description="Predict each row of a table, or each sample or image, with a saved model."
    )
    _add_predict_arguments(predict)
    keys = commands.add_parser("keys", description="Explain the keys of a run, with their defaults.")
    keys.add_argument("word", nargs="?", default="", help="list only the keys that mention this word")
    return parser


@forgiving_output()
def _report(options: argparse.Namespace) -> None:
    """Run ``noiseinj report``: rebuild the reports of one run in place, or merge a sweep or several runs."""
    from torch_noiseinj.run.experiment import report
    from torch_noiseinj.run.merge import is_one_run, merge

    folders = [folder.expanduser() for folder in options.folders]
    if is_one_run(folders) and options.out is None:
        report(folders[0], options.style)
    else:
        merge(folders, options.out and options.out.expanduser(), options.style)


def _predict(options: argparse.Namespace) -> None:
    """Run ``noiseinj predict``: apply a saved model to a file, and write the predictions as CSV.

    They go to standard output, or to the file ``--out``, which must not exist yet.
    """
    from torch_noiseinj._util.files import csv_text, write_atomically
    from torch_noiseinj.config.data import FileOptions
    from torch_noiseinj.data.saved_model import load_model

    if options.out is not None and options.out.exists():
        raise ValueError(f"--out {options.out} exists already; remove it or name another file")
    model = load_model(options.model, options.network, activation=options.activation, augmentation=options.augmentation)
    file_options = {name: value for name in FileOptions.model_fields if (value := getattr(options, name)) is not None}
    frame = model.predict_frame(options.table, options.keep, **file_options)
    text = csv_text(frame.to_dict("records"))
    if options.out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Write UTF-8, as to a file. Another encoding may lack a character of a class's name.
            sys.stdout.reconfigure(encoding="utf-8")
        print(text, end="", flush=True)
    else:
        write_atomically(options.out, text)


@forgiving_output()
def _keys(options: argparse.Namespace) -> None:
    """Run ``noiseinj keys``: print each key with its default and its meaning."""
    from torch_noiseinj.config.reference import key_references

    references = [each for each in key_references() if options.word.lower() in f"{each.key} {each.meaning}".lower()]
    if not references:
        raise ValueError(f"no key mentions {options.word!r}; noiseinj keys lists them all")
    for section, of_section in itertools.groupby(references, lambda each: each.section):
        print(section)
        for each in of_section:
            on_real_data = f"  (on real data {each.on_real_data})" if each.on_real_data else ""
            takes_a_list = "  (takes a list)" if each.takes_a_list else ""
            print(f"  {each.key}={each.default}{on_real_data}{takes_a_list}")
            print(textwrap.indent(textwrap.fill(each.meaning.replace("`", ""), 94), " " * 6))
        print()


SUBCOMMANDS = {"report": _report, "predict": _predict, "keys": _keys}


def run_subcommand(arguments: list[str]) -> None:
    """Parse a command line that begins with the name of one of the ``SUBCOMMANDS``, and run that."""
    options = _parser().parse_args(arguments)
    SUBCOMMANDS[options.command](options)
