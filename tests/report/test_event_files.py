"""TensorBoard's files stay few, and a running TensorBoard follows them."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard.summary import scalar

from runs import TINY, events, noiseinj, run, stored
from torch_noiseinj.report.render import render
from torch_noiseinj.report.tensorboard.event_files import write_runs


def report(*values):
    write_runs(Path("logs"), {"a": [(step, scalar("y", value)) for step, value in enumerate(values)]})


def sizes(folder="logs"):
    return {path: path.stat().st_size for path in Path(folder).rglob("*tfevents*")}


def test_500_reports_make_one_file_that_a_running_loader_follows():
    report(0, 0, 0)
    reader = EventAccumulator("logs/a").Reload()
    for number in range(1, 501):
        report(number, -number)
        if number % 100 == 0:
            assert [each.value for each in reader.Reload().Scalars("y")] == [number, -number]
    assert len(sizes()) == 1


def test_an_unchanged_report_adds_nothing():
    run(*TINY)
    before = sizes("out")
    noiseinj("report", "out")
    assert sizes("out") == before


@pytest.mark.parametrize("cut", [1, 20, 60])
def test_a_file_that_a_kill_cut_short_gets_a_successor(cut):
    report(1)
    reader = EventAccumulator("logs/a").Reload()
    for number in range(2, 6):
        report(0)
        last = max(sizes())
        last.write_bytes(last.read_bytes()[:-cut])
        report(number)
        assert [each.value for each in reader.Reload().Scalars("y")] == [number]
    assert len(sizes()) == 2 and events("logs") == {"a": {"y": [(0, 5)]}}


@pytest.mark.parametrize(
    ("keys", "count"), [((), 4), (("trials=0",), 4), (("trials=1", "ridge=log:1e-3:1:14", "x_axis=copies"), 7)]
)
@pytest.mark.quick_cases(2)
def test_the_address_lists_few_runs_and_all_have_curves(keys, count, capsys):
    run(*TINY, *keys)
    pattern = urllib.parse.unquote(re.search(r"regexInput=(\S+)", capsys.readouterr().out)[1])
    listed = [tags for name, tags in events("out/tensorboard").items() if re.search(pattern, name)]
    assert len(listed) == count and all(any(tag.startswith("results/") for tag in tags) for tags in listed)


@pytest.mark.slow
@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_real_tensorboard_with_few_open_files_shows_the_last_of_500_reports(fast):
    run(*TINY, "features_per_sample=1")
    results, count = stored(), len(sizes("out"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--logdir out/tensorboard --host 127.0.0.1 --port {port} --load_fast {fast} --reload_interval 1"
    server = subprocess.Popen(["sh", "-c", f'ulimit -n 1024; exec "$0" -m tensorboard.main {options}', sys.executable])

    def wait_until_it_shows(expected):
        address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=none/empirical&tag=results/test_error"
        for _ in range(120):
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
                    if (shown := [value for *_, value in json.load(answer)]) == [expected]:
                        return
            except OSError as error:
                shown = error
            time.sleep(0.5)
        pytest.fail(f"it shows {shown}, not {expected}")

    try:
        for number in range(501):
            for each in results.measurements[0].values():
                each.scores["test_error"] = number
            render(results).events.write(Path("out/tensorboard"))
            if number in (0, 500):
                wait_until_it_shows(number)
    finally:
        server.terminate()
        server.wait()
    assert len(sizes("out")) == count
