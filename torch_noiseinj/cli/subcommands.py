"""``noiseinj report`` and ``noiseinj predict``. Each imports what it needs once its arguments are understood."""

import argparse
import io
import sys
from pathlib import Path

from torch_noiseinj._util.printing import forgiving_output

NAMES = ("report", "predict")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="noiseinj")
    commands = parser.add_subparsers(dest="command")
    rebuild = commands.add_parser(
        "report", description="Rebuild the reports of a run or a sweep from the stored trials, or compare several."
    )
    rebuild.add_argument("folders", type=Path, nargs="+", metavar="folder")
    rebuild.add_argument(
        "--out", type=Path, help="the folder of a merged result (default: the sweep's, or one in runs)"
    )
    rebuild.add_argument("--style", choices=["screen", "paper"], help="of the figures (default: the run's own)")
    predict = commands.add_parser(
        "predict", description="Predict each row of a table, or each sample or image, with a saved model."
    )
    predict.add_argument("model", type=Path, help="model.npz, or the folder of its run")
    predict.add_argument(
        "table", type=Path, metavar="data", help="a table, a file of arrays, an image or a folder of images"
    )
    predict.add_argument("--network", action="append", metavar="TARGET", help="the _target_ of the model's network")
    predict.add_argument("--out", type=Path, help="a new CSV file (default: standard output)")
    predict.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="show it beside the predictions")
    predict.add_argument("--delimiter")
    predict.add_argument("--decimal", choices=["point", "comma"])
    predict.add_argument("--encoding")
    predict.add_argument("--header", action=argparse.BooleanOptionalAction)
    predict.add_argument("--multiline", action=argparse.BooleanOptionalAction)
    predict.add_argument("--sheet")
    predict.add_argument("--date-order", choices=["day_first", "month_first"])
    return parser


@forgiving_output()
def _report(options: argparse.Namespace) -> None:
    from torch_noiseinj.run.experiment import report
    from torch_noiseinj.run.merge import merge
    from torch_noiseinj.run.sweeps import is_one_run

    folders = [folder.expanduser() for folder in options.folders]
    if is_one_run(folders) and options.out is None:
        report(folders[0], options.style)
    else:
        merge(folders, options.out and options.out.expanduser(), options.style)


def _predict(options: argparse.Namespace) -> None:
    from torch_noiseinj._util.files import csv_text, write_atomically
    from torch_noiseinj.config.data import FileOptions
    from torch_noiseinj.data.saved_model import load_model

    if options.out is not None and options.out.exists():
        raise ValueError(f"--out {options.out} exists already; remove it or name another file")
    model = load_model(options.model, options.network)
    spelling = {name: value for name in FileOptions.model_fields if (value := getattr(options, name)) is not None}
    frame = model.predict_frame(options.table, options.keep, **spelling)
    text = csv_text(frame.to_dict("records"))
    if options.out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as in a file: an escape would change a class's name
        print(text, end="", flush=True)
    else:
        write_atomically(options.out, text)


def run_subcommand(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    (_report if options.command == "report" else _predict)(options)
