"""Averaging at test time, below the run layer: the outputs, cross-validation, and the estimators."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj._util.modules import name_of
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.estimator import AugmentedLogisticClassifier, AugmentedRidgeClassifier, AugmentedRidgeRegressor
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.averaging.by_contents import Averaging
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.solver import Candidates, ClosedForm
from torch_noiseinj.losses import LOGISTIC
from torch_noiseinj.metrics import SQUARED_ERROR, WRONG_CLASSES
from torch_noiseinj.samples.partitions import Units

NOISE = ni.GaussianNoise(0.5)
BOTH = ni.Chain(ni.GaussianNoise(0.5), ni.Dropout(0.3), ni.InvertedDropout(0.2))
WITH_LAW = [*AUGMENTATIONS[:3], ni.FeatureNoise(0.4), ni.GaussianNoise(np.array([0, 0.2, 1, 2])), BOTH]
X, Y = (part.numpy() for part in problem(40, 4))


def jitter(x):
    return x * (1 + torch.rand_like(x))


def mixup(x):
    return 0.7 * x + 0.3 * x[torch.randperm(len(x))]


def layer(width=6, activation="sigmoid"):
    return ni.RandomFeatures(4, width, activation, seed=1, bias_std=0.5)


def averaged(design, x, test_copies):
    """The averaged features of ``x``, as the outputs of the identity matrix."""
    (outputs,) = HeldOutInputs(x, test_copies).outputs(design, [torch.eye(design.width)])
    return outputs


def simulated(model, x, augmentation, copies=4000):
    """The mean and the variance of a copy's features, by calling the model in training mode."""
    torch.manual_seed(0)
    features = model.train().features(x.repeat(copies, 1), augmentation).to_dense().view(copies, len(x), -1)
    return features.mean(0), features.var(0)


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize("augmentation", WITH_LAW, ids=name_of)
def test_the_exact_mean_is_that_of_the_models_own_copies(augmentation, activation):
    model, (x, _) = layer(activation=activation), problem(3, 4)
    mean, variance = simulated(model, x, augmentation)
    found = averaged(checked_design(model, x, augmentation, 0), x, math.inf)
    assert ((found - mean).abs() <= 4 * (variance / 4000).sqrt() + 1e-3).all()


@pytest.mark.parametrize("by_contents", [False, True])
@pytest.mark.parametrize("augmentation", [*AUGMENTATIONS, BOTH, ni.Sometimes(NOISE), jitter], ids=name_of)
def test_five_copies_have_the_mean_of_one_and_a_fifth_of_its_variance(augmentation, by_contents):
    model, (x, _), samples = layer(), problem(1, 4), 200
    mean, variance = simulated(model, x, augmentation)
    design = checked_design(model, x, augmentation, 0)
    nearly_equal = x + 1e-6 * torch.arange(samples)[:, None]
    if by_contents:
        found = Averaging(design.augmentation, 5, 0, None).features(design.features, nearly_equal)
    else:
        found = averaged(design, nearly_equal, 5)
    assert ((found.mean(0) - mean).abs() < 4 * (variance * (1 / (5 * samples) + 1 / 4000)).sqrt()).all()
    assert ((5 * found.var(0) / variance - 1).abs() < 4 * math.sqrt(3 / samples)).all()


def test_the_test_copies_are_not_the_training_copies_and_follow_the_seed():
    x, _ = problem(300, 4)
    design = checked_design(ni.FrozenFeatures(), x, NOISE, 0)
    in_training, in_test = design.materialised(1)[0] - x, averaged(design, x, 1) - x
    in_validation = HeldOutInputs(x, 1).features(design, (Stream.TRAIN,)).all() - x
    correlations = torch.corrcoef(torch.stack([in_training, in_test, in_validation]).flatten(1))
    assert correlations.triu(1).abs().max() < 4 / math.sqrt(x.numel())
    assert torch.equal(averaged(design, x, 3), averaged(design, x, 3))
    assert not torch.equal(averaged(design, x, 3), averaged(replace(design, seed=1), x, 3))


@pytest.mark.parametrize("augmentation", [None, ni.GaussianNoise(0)])
def test_without_an_augmentation_the_prediction_is_the_clean_one(augmentation):
    x, _ = problem(5, 4)
    design = replace(checked_design(layer(), x, None, 0), augmentation=augmentation)
    assert all(torch.equal(averaged(design, x, copies), layer().features(x)) for copies in (0, 3, math.inf))


@pytest.mark.parametrize("augmentation", [*AUGMENTATIONS, BOTH, ni.OnFeatures(jitter)], ids=name_of)
def test_a_result_does_not_depend_on_the_other_widths(augmentation):
    x, _ = problem(300, 4)
    design, test = checked_design(layer(140), x, augmentation, 0), HeldOutInputs(x, 2)
    readouts = [torch.randn(width, 1, generator=torch.Generator().manual_seed(0)) for width in (5, 140, 130)]
    for readout, together in zip(readouts, test.outputs(design, readouts), strict=True):
        (alone,) = test.outputs(design.narrowed(len(readout)), [readout])
        assert distance(together, alone) < 1e-12


def test_many_copies_are_made_a_bounded_number_at_a_time():
    sizes = []

    def recording(h):
        sizes.append(len(h))
        return h.tanh()

    x, _ = problem(300, 4)
    design = checked_design(layer(activation=recording), x, NOISE, 0)
    assert (
        distance(averaged(design, x, 200), averaged(checked_design(layer(6, "tanh"), x, NOISE, 0), x, math.inf)) < 0.05
    )
    assert sum(sizes) == 300 * 200 and max(sizes) <= 6144


def test_sparse_inputs_are_averaged_in_their_stored_entries():
    x = scipy.sparse.random_array((200, 30), density=0.2, rng=0)
    design, dense = checked_design(ni.FrozenFeatures(), x, ni.InputDropout(0.2), 0), torch.tensor(x.toarray())
    ratios = (averaged(design, design.x, 4) / dense)[dense != 0]  # the mean of four masks, each 0 or 1.25
    assert not averaged(design, design.x, 4)[dense == 0].any()
    assert abs(ratios.mean() - 1) < 4 * 0.25 / math.sqrt(len(ratios)) and ratios.std() == pytest.approx(0.25, rel=0.1)
    assert distance(averaged(replace(design, augmentation=ni.Dropout(0.25)), design.x, math.inf), 0.75 * dense) < 1e-12
    with pytest.raises(ValueError, match="zeros GaussianNoise may fill in"):
        averaged(replace(design, augmentation=NOISE), design.x, 4)


@pytest.mark.parametrize("test_copies", [3, math.inf])
@pytest.mark.parametrize("corrupted", [False, True])
@pytest.mark.parametrize("augmentation", [NOISE, ni.Dropout(0.3)], ids=str)
def test_leaving_one_out_equals_refits_that_predict_from_fresh_copies(augmentation, corrupted, test_copies):
    x, y = problem(270, 4, 2)
    design, targets = checked_design(layer(), x, augmentation, 2), Targets(y, None, True)
    inputs, rows = HeldOutInputs(x + 0.3 if corrupted else None, test_copies), design.materialised(2)
    seed = derive_seed(2, Stream.TEST_COPIES, Stream.TRAIN)
    shown = replace(design, x=x + 0.3 * corrupted, seed=seed)
    tested = shown.materialised(3).mean(0) if test_copies == 3 else averaged(design, shown.x, math.inf)
    exact = leave_one_out.exact(design, targets, 2)([1e-3], inputs)[0]
    pairs = Units(np.arange(270) // 2, are_repeats=True)
    rank_one = leave_one_out.rank_one(design, targets, 2, repeats=pairs)([1e-3], inputs)[0]
    scatter = (rows - rows.mean(0)).flatten(0, 1) / math.sqrt(2)
    for i in (0, 101, 269):
        others = np.arange(270) != i
        fit = Ridge(2 * 270 * 1e-3).fit(rows[:, others].flatten(0, 1), y[others].repeat(2, 1))
        assert distance(exact[i], fit.predict(tested[i, None])[0]) < 1e-8
        # The rank-one form leaves out the means of both repeats, and keeps the scatter of all copies.
        others = np.arange(270) // 2 != i // 2
        penalty = np.pad(np.r_[scatter, math.sqrt(270 * 1e-3) * np.eye(6)], [(0, 0), (0, 1)])
        means = np.c_[rows.mean(0), np.ones(270)][others]
        w = np.linalg.lstsq(np.r_[means, penalty], np.r_[y[others], np.zeros((len(penalty), 2))])[0]
        assert distance(rank_one[i], np.r_[tested[i], 1] @ w) < 1e-8


@pytest.mark.parametrize("logistic", [False, True])
def test_folds_equal_refits_that_predict_from_fresh_copies(logistic, monkeypatch):
    monkeypatch.setattr("torch_noiseinj.fit.iterative.pooled.is_poolable", lambda *_, **__: False)  # so it is exact
    x, y = problem(45, 4, 1)
    y, folds = y.sign(), Folds.of(Units(np.arange(45)), 3, 0)
    design, corrupted = checked_design(layer(), x, NOISE, 2), x + 0.3
    predict = by_folds(design, Targets(y, None, True), 2, folds, *[LOGISTIC][:logistic])
    found, again, unaveraged = (predict([1e-2], HeldOutInputs(corrupted, copies))[0] for copies in (3, 3, 0))
    assert distance(again, found) < 1e-12 < distance(unaveraged, found)
    rows = design.materialised(2)
    if not logistic:  # the closed form draws the training copies of each fold apart
        for fold, part in enumerate(map(torch.from_numpy, folds.parts)):
            rows[:, part] = design.subset(part, derive_seed(2, Stream.FOLDS, fold)).materialised(2)
    for fold, part in enumerate(folds.parts):
        others = np.setdiff1d(np.arange(45), part)
        peer = LogisticRegression(C=1 / (60 * 1e-2), tol=1e-10) if logistic else Ridge(60 * 1e-2)
        peer.fit(rows[:, others].flatten(0, 1), y[others, 0].repeat(2))
        seed = derive_seed(2, Stream.TEST_COPIES, Stream.FOLDS, fold)
        tested = replace(design, x=corrupted[part], seed=seed).materialised(3).mean(0).numpy()
        expected = tested @ peer.coef_.ravel() + peer.intercept_
        assert distance(found[part, 0], expected) < (2e-2 if logistic else 1e-8)  # L-BFGS only ranks the candidates


@pytest.mark.parametrize("settings", [{"form": "exact"}, {"form": "rank_one"}, {"folds": 3}], ids=str)
def test_jobs_that_share_their_fits_choose_as_they_would_alone(settings):
    x, y = problem(40, 4, 1)
    design, validation = checked_design(layer(20), x, None, 0), Validation(SQUARED_ERROR, **settings)
    plain = Candidates(20, 3, [None, NOISE], [1e-3, 1], validation)
    jobs = [plain._replace(inputs=HeldOutInputs(c, t)) for c in (None, x + 0.3) for t in (0, 2, math.inf)]
    together = [fit.selection.scores for fit in ClosedForm().train(design, Targets(y), jobs)]
    for job, scores in zip(jobs, together, strict=True):
        np.testing.assert_allclose(
            ClosedForm().train(design, Targets(y), [job])[0].selection.scores, scores, rtol=1e-10
        )
    assert len({scores[0, 0] for scores in together}) == 2 and len({scores[1, 0] for scores in together}) == 6


@pytest.mark.parametrize("test_copies", [4, math.inf])
@pytest.mark.parametrize("settings", [{"form": "exact"}, {"form": "rank_one"}, {"folds": 3}], ids=str)
def test_random_labels_are_predicted_no_better_than_by_chance(settings, test_copies):
    x, _ = problem(200, 4)
    y = torch.tensor(np.random.default_rng(1).choice([-1.0, 1.0], (200, 1)))
    validation, inputs = Validation(WRONG_CLASSES, **settings), HeldOutInputs(test_copies=test_copies)
    job = Candidates(300, 4, [ni.GaussianNoise(0.01)], [1e-5], validation, inputs)
    (fit,) = ClosedForm().train(checked_design(layer(300, "sign"), x, None, 0), Targets(y), [job])
    assert fit.solution.train_error < 0.1  # the fit knows the labels by heart
    assert abs(fit.selection.score - 0.5) < 3 * math.sqrt(2 * 0.25 / 200)


@parametrize_with_checks(
    [
        AugmentedRidgeRegressor(60, level=0.2, test_copies=4),
        AugmentedLogisticClassifier(20, copies=2, test_copies=math.inf),
    ],
    expected_failed_checks=lambda _: {"check_sample_weight_equivalence_on_dense_data": "a repeat gets its own copies"},
)
@pytest.mark.quick_cases(41)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def drop_words(texts):
    return [" ".join(word for word in text.split() if torch.rand(()) < 0.7) + " and so on" for text in texts]


def count_letters(texts):
    return torch.tensor([[text.count(letter) for letter in "abno"] for text in texts], dtype=torch.float64)


TEXTS = [" ".join(np.random.default_rng(i).choice(["a", "bb", "on"], 1 + i % 7)) for i in range(40)]
SPARSE = scipy.sparse.csr_array(X * (np.abs(X) > 0.7))


@pytest.mark.parametrize(
    ("x", "settings"),
    [
        (X, {}),
        (X, {"method": "dropout", "test_copies": 130}),
        (X, {"method": BOTH}),
        (X, {"method": jitter, "test_copies": 1}),
        (X.reshape(-1, 1, 2, 2), {"method": ni.Flip()}),
        (SPARSE, {"method": "input_dropout", "features": "identity"}),
        (np.array(TEXTS, object), {"method": drop_words, "features": count_letters}),
    ],
)
def test_an_estimator_gives_a_sample_the_same_prediction_in_any_batch(x, settings):
    fitted = AugmentedRidgeRegressor(
        **{"num_features": 20, "copies": 2, "test_copies": 3, "random_state": 0} | settings
    )
    outputs, order = fitted.fit(x, Y).predict(x), np.random.default_rng(0).permutation(40)[:9]
    assert distance(pickle.loads(pickle.dumps(fitted)).predict(x[order]), outputs[order]) < 1e-12
    assert distance(fitted.predict(x[:1]), outputs[:1]) < 1e-12
    assert distance(fitted.set_params(test_copies=0).fit(x, Y).predict(x), outputs) > 1e-2


@pytest.mark.parametrize("method", ["input_dropout", "noise"])
def test_sparse_and_dense_rows_get_the_same_copies(method):
    fitted = AugmentedRidgeRegressor(features="identity", method=method, test_copies=3).fit(SPARSE.toarray(), Y)
    assert distance(fitted.predict(SPARSE), fitted.predict(SPARSE.toarray())) < 1e-12


def test_an_augmentation_that_mixes_samples_sees_only_the_sample_itself():
    x, _ = problem(12, 4)
    design = checked_design(layer(), x, mixup, 0)
    design.materialised(1)
    assert distance(averaged(design, x, 2), layer().features(x)) < 1e-12


def test_the_estimators_estimate_is_that_of_its_averaged_predictions():
    x, y = (part.numpy() for part in problem(1500, 10))
    errors = {}
    for test_copies in (1, math.inf):
        settings = {"activation": "sign", "level": [1.0], "test_copies": test_copies, "random_state": 0}
        fitted = AugmentedRidgeClassifier(100, **settings).fit(x[:500], y[:500] > 0)
        errors[test_copies] = error = 1 - fitted.score(x[500:], y[500:] > 0)
        assert abs(fitted.cv_error_ - error) < 3 * math.sqrt(error * (1 - error) * (1 / 500 + 1 / 1000))
    assert errors[1] > errors[math.inf] + 0.08


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[({"test_copies": bad}, "test_copies must be a whole number") for bad in (-1, 2.5, math.nan, "8", [1], True)],
        ({"test_copies": math.inf, "method": jitter}, "test_copies=inf needs the law.*finite number"),
        ({"test_copies": math.inf, "method": ni.Sometimes(NOISE)}, "test_copies=inf needs the law"),
        ({"test_copies": math.inf, "method": "input_dropout"}, "only in a linear model"),
        ({"test_copies": math.inf, "features": torch.tanh}, "or in one random layer"),
    ],
)
def test_what_cannot_be_averaged_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        AugmentedRidgeRegressor(10, **settings).fit(X, Y)
