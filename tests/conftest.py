import pytest
import threadpoolctl
import torch

import torch_noiseinj  # noqa: F401  (loads the BLAS libraries, so that they can be limited)

# The tests run in parallel processes, where thread pools only get in each other's way.
torch.set_num_threads(1)
threadpoolctl.threadpool_limits(1)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
