"""The arguments that the theory's public functions share."""

import functools
import inspect

import pytest
import torch

import torch_noiseinj as ni
from torch_noiseinj import theory

SETTING = {"activation": "relu", "teacher": ni.Teacher("sign"), "samples_per_dim": 2, "features_per_sample": 1}
CALLS = {
    "predict": functools.partial(theory.predict, ridge=0.1),
    "tune": functools.partial(theory.tune, None),
    "copies_needed": functools.partial(theory.copies_needed, augmentation=None, ridge=0.1),
    "translate": functools.partial(theory.translate, ni.Dropout(0.2), ridge=0.1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_or_missing_keyword_is_named_with_its_function(name):
    without_teacher = {key: value for key, value in SETTING.items() if key != "teacher"}
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'teachr'"):
        CALLS[name](**without_teacher, teachr=SETTING["teacher"])
    with pytest.raises(TypeError, match=rf"{name}\(\) missing .* 'teacher'"):
        CALLS[name](**without_teacher)


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("tune", {"augmentation"}), ("copies_needed", {"copies", "loss"}), ("translate", {"test_std", "loss", "samples"})],
)
def test_a_function_takes_the_arguments_of_predict_that_apply_to_it(name, left_out):
    of_predict, own = (inspect.signature(getattr(theory, each)).parameters for each in ("predict", name))
    assert of_predict.keys() - own.keys() == left_out
    for key in left_out:
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{key}'"):
            CALLS[name](**SETTING, **{key: of_predict[key].default})


@pytest.mark.parametrize("name", ["predict", "tune", "copies_needed"])
@pytest.mark.parametrize(
    "doubtful", [{"activation": torch.abs}, {"spectrum": [3.0, 3.0]}, {"variances": theory.input_variances(9, 50)}]
)
def test_a_warning_points_at_the_caller(name, doubtful):
    with pytest.warns(ni.AssumptionWarning) as caught:
        CALLS[name](**SETTING | doubtful)
    assert {warning.filename for warning in caught} == {__file__}


def test_every_function_says_how_to_make_a_teacher_of_a_name():
    calls = [functools.partial(call, **SETTING) for call in CALLS.values()]
    for call in [*calls, functools.partial(theory.best_possible, samples_per_dim=2), theory.has_best_possible]:
        with pytest.raises(ValueError, match=r"teacher must be a Teacher, such as Teacher\('sign'\), got 'sign'"):
            call(teacher="sign")
