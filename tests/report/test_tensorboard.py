"""What TensorBoard's own readers find in a report: the lines of HParams, and the charts of a sweep."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import backend_context

import torch_noiseinj as ni
from runs import TINY, events, hparams, noiseinj, run


def test_the_clean_and_the_corrupted_error_of_a_method_stay_apart():
    x = np.random.default_rng(0).normal(size=(80, 3))
    keys = {"num_features": 10, "trials": 2, "learning_curves": False, "baselines": False, "out": "out"}
    result = ni.compare(x, x.sum(1), ["none"], corruptions={"squashed": torch.nn.Tanh()}, **keys)
    expected = dict(zip(result.table.corruption.fillna("(clean)"), result.table.test_error, strict=True))
    assert expected["squashed"] > 2 * expected["(clean)"]

    folder = Path("out/tensorboard")
    scalars = [events(path)["."] for path in folder.glob("hparams/*")]
    shown = {
        settings["corruption"]: session["top_setting/test_error"][0][1]
        for settings, session in zip(hparams(folder), scalars, strict=True)
    }
    assert shown == pytest.approx(expected)


def test_a_logdir_above_several_runs_keeps_the_metrics_of_each():
    run(*TINY, "methods=none", out="runs/classes")
    run(*TINY, "methods=none", "teacher=relu", out="runs/values")
    multiplexer = EventMultiplexer().AddRunsFromDirectory("runs").Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(multiplexer, "runs")))
    request = RequestContext()
    experiment = context.experiment_from_metadata(
        request, "", True, context.hparams_metadata(request, ""), context.hparams_from_data_provider(request, "", None)
    )
    assert {"top_setting/test_auc", "top_setting/test_r2"} <= {info.name.tag for info in experiment.metric_infos}


@pytest.mark.slow
def test_a_sweep_has_the_curves_of_every_metric_and_no_chart_lacks_some_of_its_tags():
    noiseinj("-m", *TINY, "methods=none,noise", "activation=relu,tanh", "out=out")
    runs = events("out/tensorboard")
    tags = runs["noise std=0.5/empirical"]
    for name in ("results/tanh/test_error", "results/tanh/train_error", "other_metrics/tanh/test_auc"):
        assert len(tags[f"{name}_vs_features_per_sample_x1000"]) == 3
    reader = EventAccumulator("out/tensorboard/none/empirical").Reload()
    layout = Layout.FromString(reader.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    for series in (each for category in layout.category for chart in category.chart for each in chart.margin.series):
        assert {len({series.value, series.lower, series.upper} & tags.keys()) for tags in runs.values()} == {0, 3}
    # Time Series opens the first two groups of tags.
    assert sorted({tag.partition("/")[0] for tags in runs.values() for tag in tags})[:3] == [
        "gains",
        "other_metrics",
        "results",
    ]
