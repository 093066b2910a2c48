import io

import pytest
import threadpoolctl
import torch
from PIL import Image

from torch_noiseinj.experiment.report import plots

# The tests run in parallel processes, where thread pools only get in each other's way.
torch.set_num_threads(1)
threadpoolctl.threadpool_limits(1)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def skip_rendering(request, monkeypatch):
    """Figures are built everywhere, but rendering is slow, so only tests marked ``renders`` do it."""
    if not request.node.get_closest_marker("renders"):
        blank = io.BytesIO()
        Image.new("RGBA", (1, 1)).save(blank, "png")
        monkeypatch.setattr(plots, "rendered", lambda figure, kind: blank.getvalue())
