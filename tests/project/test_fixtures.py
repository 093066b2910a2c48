"""The fixtures that share work between tests hide nothing."""

import sys
from unittest import mock

import pytest

from runs import TINY, run
from torch_noiseinj.theory import tuning
from torch_noiseinj.theory.setting import Setting

TUNED = *TINY, "trials=0", "methods=noise", "noise.std=tuned", "features_per_sample=1"


def searches(out):
    """Run the command, and count the searches that it makes. This patches nothing, which would stop the sharing."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        run(*TUNED, out=out)
    finally:
        sys.setprofile(None)
    return calls.count(tuning.minimise.__code__)


@pytest.mark.parametrize(("owner", "name"), [(tuning, "_best_strength"), (Setting, "errors")])
@pytest.mark.quick_cases(1)
def test_a_test_that_patches_the_theory_gets_no_shared_tuning(owner, name):
    run(*TUNED, out="first")
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)):
        assert searches("patched") > 0
    assert searches("unpatched") == 0


def test_a_test_that_patches_the_theory_leaves_no_shared_tuning():
    with mock.patch.dict(tuning._SEARCHES, squared=tuning._SEARCHES["squared"]._replace(tie=1)):
        assert run(*TUNED, "copies=7", out="patched").level[0] == 0
    assert run(*TUNED, "copies=7").level[0] > 0
