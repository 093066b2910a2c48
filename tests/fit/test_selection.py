import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge, RidgeCV

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.estimator import AugmentedRidgeClassifier, AugmentedRidgeRegressor
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.nested import nested
from torch_noiseinj.fit.selection.ridge_search import Scored
from torch_noiseinj.fit.selection.search import select
from torch_noiseinj.metrics import SQUARED_ERROR
from torch_noiseinj.samples.partitions import Units

X, Y = (part.numpy() for part in problem(60, 5))
NOISE = ni.GaussianNoise(0.5)


def regressor(**settings):
    return AugmentedRidgeRegressor(**{"num_features": 30, "copies": 4, "random_state": 0} | settings)


def refit(rows, y, weights, keep, penalty, intercept):
    copies = len(rows)
    return Ridge(penalty, fit_intercept=intercept, solver="svd").fit(
        rows[:, keep].flatten(0, 1), np.tile(y[keep], (copies, 1)), np.tile(weights[keep], copies)
    )


@pytest.mark.parametrize(("samples", "width", "copies"), [(25, 12, 3), (12, 50, 2), (270, 6, 2)])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=str)
def test_leave_one_sample_out_equals_refits(augmentation, plain, samples, width, copies):
    x, y = problem(samples, 4, 2)
    weights = np.ones(samples) if plain else np.random.default_rng(0).uniform(0.2, 2, samples)
    design = checked_design(ni.RandomFeatures(4, width, seed=1), x, augmentation, 2)
    targets, ridges = Targets(y, None if plain else torch.tensor(weights), not plain), [1e-4, 0.3]
    rows, left_out = design.materialised(copies), range(0, samples, 1 + samples // 26)
    found = leave_one_out.exact(design, targets, copies)(ridges)
    for predictions, ridge in zip(found, ridges, strict=True):
        penalty = copies * weights.sum() * ridge
        fits = [refit(rows, y, weights, np.arange(samples) != i, penalty, not plain) for i in left_out]
        expected = [fit.predict(design.clean(x[i, None]))[0] for fit, i in zip(fits, left_out, strict=True)]
        assert distance(predictions[left_out], np.array(expected)) < 1e-8


@pytest.mark.parametrize("method", ["none", "noise", "dropout"])
def test_folds_at_infinite_copies_equal_refits(method):
    fitted = regressor(method=method, level=0.3, copies=math.inf, ridge=[1e-2], folds=3).fit(X, Y)
    folds = np.array_split(numpy_stream(fitted.seed_, Stream.FOLDS).permutation(len(X)), 3)
    errors = []
    for fold in folds:
        others = regressor(method=method, level=0.3, copies=math.inf, ridge=1e-2)
        errors += list(others.fit(np.delete(X, fold, 0), np.delete(Y, fold)).predict(X[fold]) - Y[fold])
    assert (fitted.cv_scheme_, fitted.cv_error_) == ("3-fold", pytest.approx(np.mean(np.square(errors)), rel=1e-5))


def test_a_fold_never_sees_its_own_targets():
    x, y = problem(30, 4, 1)
    design, changed = checked_design(ni.RandomFeatures(4, 50), x, NOISE, 0), y.clone()
    changed[7] += 100
    folds = Folds.of(Units(np.arange(30)), 3, 0)
    before, after = (by_folds(design, Targets(t, None, True), 5, folds)([1e-3])[0] for t in (y, changed))
    same = (before - after).abs()[:, 0] < 1e-8
    assert same[7]
    assert same.sum() == 10


def test_the_estimate_does_not_leak_where_ridge_cv_does():
    x, digit = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] - x.mean(0)) / x.std(), np.where(digit[order] % 2, 1.0, -1.0)
    fitted = regressor(num_features=600, level=0.1, ridge=[1e-5]).fit(x[:300], y[:300])
    losses = (fitted.predict(x[300:]) - y[300:]) ** 2
    se = losses.std() * math.sqrt(1 / 300 + 1 / len(losses))
    assert abs(fitted.cv_error_ - losses.mean()) < 3 * se
    noise = ni.GaussianNoise(0.1)
    rows = ni.augmented_features(fitted.model_, x[:300], augmentation=noise, copies=4, seed=fitted.seed_)
    leaky = RidgeCV([1200 * 1e-5]).fit(rows.flatten(0, 1), np.tile(y[:300], 4))
    assert -leaky.best_score_ < losses.mean() - 3 * se


@pytest.mark.parametrize(
    ("copies", "form", "scheme"),
    [
        (4, "exact", "leave-one-sample-out"),
        (129, "exact", "5-fold"),
        (math.inf, "exact", "5-fold"),
        (129, "rank_one", "leave-one-sample-out"),
        (math.inf, "rank_one", "leave-one-sample-out"),
    ],
)
def test_lists_are_chosen_from_and_the_choice_is_refitted(copies, form, scheme):
    levels, ridges = [0, 0.3, 3], [1e-5, 1e-2, 100]
    fitted = regressor(level=levels, ridge=ridges, copies=copies, leave_one_out=form).fit(X, Y)
    assert fitted.cv_scheme_ == scheme
    assert fitted.cv_errors_[levels.index(fitted.level_), ridges.index(fitted.ridge_)] == fitted.cv_errors_.min()
    direct = regressor(level=fitted.level_, ridge=fitted.ridge_, copies=copies).fit(X, Y)
    np.testing.assert_array_equal(fitted.predict(X), direct.predict(X))


@pytest.mark.parametrize(("samples", "width", "copies"), [(25, 12, 3), (12, 50, 2), (270, 6, 2), (20, 8, 1)])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=str)
def test_the_rank_one_form_equals_refits_that_keep_the_scatter(augmentation, plain, samples, width, copies):
    x, y = problem(samples, 4, 2)
    weights = np.ones(samples) if plain else np.random.default_rng(0).uniform(0.2, 2, samples)
    design = checked_design(ni.RandomFeatures(4, width, seed=1, bias_std=0.5), x, augmentation, 2)
    targets, ridges = Targets(y, None if plain else torch.tensor(weights), not plain), [1e-4, 0.3]
    rows, roots, ones = design.materialised(copies).numpy(), np.sqrt(weights)[:, None], float(not plain)
    means, clean = (np.c_[each, np.full(samples, ones)] for each in (rows.mean(0), design.clean(x)))
    scatter = ((rows - rows.mean(0)) * roots / math.sqrt(copies)).reshape(-1, width)
    for predictions, ridge in zip(leave_one_out.rank_one(design, targets, copies)(ridges), ridges, strict=True):
        penalty = np.pad(np.r_[scatter, math.sqrt(weights.sum() * ridge) * np.eye(width)], [(0, 0), (0, 1)])
        for i in range(0, samples, 1 + samples // 6):
            a, b = np.delete(roots * means, i, 0), np.delete(roots * y.numpy(), i, 0)
            w = np.linalg.lstsq(np.r_[a, penalty], np.r_[b, np.zeros((len(penalty), 2))])[0]
            np.testing.assert_allclose(predictions[i], clean[i] @ w, atol=1e-8)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS[:3], ids=str)
def test_the_rank_one_form_at_infinite_copies_is_the_limit_of_many(augmentation):
    x, y = problem(20, 4, 1)

    def held_out(copies, seed=0):
        design = checked_design(ni.RandomFeatures(4, 8, seed=1, bias_std=0.5), x, augmentation, seed)
        return leave_one_out.rank_one(design, Targets(y, None, True), copies)([1e-2])

    sampled = torch.stack([held_out(400, seed) for seed in range(16)])
    assert ((held_out(math.inf) - sampled.mean(0)).abs() < 4.5 * sampled.std(0) / 4).all()


def chosen(ridges, width=30, y=Y, **settings):
    design = checked_design(ni.RandomFeatures(5, width, seed=1, bias_std=0.5), X, None, 0)
    targets = Targets(torch.tensor(y)[:, None], None, True)
    return select(design, targets, [None], ridges, 1, Validation(SQUARED_ERROR, **settings))[0]


@pytest.mark.parametrize("ridges", [[1e-7, 1e-6], [10, 100]])
def test_a_choice_at_an_end_of_the_ridges_leads_beyond_them(ridges):
    everywhere, found = chosen(np.geomspace(1e-7, 100, 19).tolist()), chosen(ridges, extends=True)
    assert (found.ridge, found.score) == pytest.approx((everywhere.ridge, everywhere.score))
    assert chosen(ridges).ridge in ridges


def test_the_search_for_a_ridge_ends_where_the_fit_is_a_constant():
    y = np.linalg.svd(np.c_[X, np.ones(60)])[0][:, -1]  # orthogonal to the inputs
    assert 1 < chosen([0.1, 1], y=y, extends=True).ridge < 1e5


def test_a_candidate_that_is_too_ill_conditioned_drops_out():
    with pytest.warns(ni.NumericalWarning, match="dropped out: ridge=0 "):
        found = chosen([0, 1e-2, 1], 200, falls_back=False)
    others = chosen([1e-2, 1], 200)
    assert (found.ridge, found.scheme) == (others.ridge, "leave-one-sample-out")
    np.testing.assert_allclose(found.scores[0], [np.nan, *others.scores[0]])
    with pytest.warns(ni.NumericalWarning, match="dropped out"):
        assert chosen([0, 100], 200, falls_back=False, extends=True).ridge == chosen([0.1, 1, 10], 200).ridge
    with pytest.raises(ni.NumericalError, match="too small"):
        chosen([0], 200, falls_back=False)


def test_each_output_can_choose_its_own_ridge():
    y, settings = np.c_[X[:, 0], np.random.default_rng(1).normal(size=60)], {"ridge": [1e-4, 1e-2, 10], "level": 0.1}
    together = regressor(ridge_per_output=True, **settings).fit(X, y)
    alone = [regressor(**settings).fit(X, column) for column in y.T]
    assert together.ridge_.tolist() == [each.ridge_ for each in alone] == [1e-4, 10]
    assert together.cv_error_ == pytest.approx(np.mean([each.cv_error_ for each in alone]))
    np.testing.assert_allclose(together.predict(X).T, [each.predict(X) for each in alone], atol=1e-9)


def test_groups_are_held_out_together():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(80), 5)
    x, y = rng.normal(size=(80, 8))[groups] + 0.02 * rng.normal(size=(400, 8)), rng.integers(2, size=80)[groups]
    model = AugmentedRidgeClassifier(200, method="none", ridge=[1e-4], random_state=0)
    assert model.set_params(repeats="independent").fit(x, y).cv_error_ < 0.05
    assert model.fit(x, y, groups=groups).cv_error_ == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(80))
    assert model.cv_scheme_ == "5-fold by group"
    with pytest.raises(ValueError, match="groups must have a label for each"):
        model.fit(x, y, groups=groups[1:])


def test_a_fold_in_time_order_never_sees_the_future():
    (x, y), times = problem(60, 4, 1), np.random.default_rng(0).permutation(60) // 2
    design, folds = checked_design(ni.RandomFeatures(4, 50), x, NOISE, 0), Folds.of(Units.of(times, timed=True), 5, 0)
    changed = y + 100 * torch.tensor(times == 17)[:, None]
    before, after = (by_folds(design, Targets(t, None, True), 3, folds)([1e-3])[0] for t in (y, changed))
    np.testing.assert_array_equal((before - after).abs()[:, 0] > 1e-8, times >= 20)


def quarter_turn(images):
    turns = torch.randint(4, (len(images),)).tolist()
    return torch.stack([torch.rot90(image, turn) for image, turn in zip(images, turns, strict=True)])


@pytest.mark.parametrize(
    ("method", "ridges", "accurate_form"),
    [(quarter_turn, [1e-3, 1e-2], "exact"), (NOISE, [1e-3], "exact"), (NOISE, [1e-3, 1e-2], "rank_one")],
)
def test_the_rank_one_form_is_the_default_only_where_it_is_accurate(method, ridges, accurate_form):
    digits = load_digits()
    x, y = (digits.images[:60] - 5) / 6, np.eye(10)[digits.target[:60]]
    errors = {
        form: regressor(num_features=200, method=method, copies=8, ridge=ridges, leave_one_out=form).fit(x, y).cv_error_
        for form in leave_one_out.FORMS
    }
    assert errors["auto"] == errors[accurate_form]
    assert errors["auto"] == pytest.approx(errors["exact"], rel=0.03)
    assert method is NOISE or errors["rank_one"] < 0.9 * errors["exact"]


def test_the_nested_score_equals_choosing_on_the_other_blocks():
    rng = np.random.default_rng(0)
    losses, blocks = rng.uniform(size=(40, 50)), np.split(rng.permutation(50), [5, 20, 26, 41])
    without = np.array([np.delete(losses, block, 1).mean(1) for block in blocks]).T
    costs, errors = np.column_stack([losses.mean(1), without]), rng.uniform(size=losses.shape)
    scores = np.array([errors.mean(1), *(np.delete(errors, block, 1).mean(1) for block in blocks)]).T
    candidates = [Scored(0, score, cost, cost[:1], cost, None) for score, cost in zip(scores, costs, strict=True)]
    found = nested(candidates, np.array([1 - len(block) / 50 for block in blocks]))
    chosen = np.empty(50)
    for block, others in zip(blocks, without.T, strict=True):
        chosen[block] = errors[others.argmin(), block]  # the choice follows the costs
    assert found.scores == pytest.approx([chosen.mean(), *(np.delete(chosen, block).mean() for block in blocks)])


def test_the_cost_by_which_methods_are_compared_is_unbiased_and_steady():
    rng, costs, scores = np.random.default_rng(0), [], []
    for _ in range(300):
        losses = rng.normal(size=(6, 20))  # six candidates whose true cost is 0, on twenty blocks
        lines = np.column_stack([losses.mean(1), (losses.sum(1, keepdims=True) - losses) / 19])
        found = nested([Scored(0, line, line, line[:1], line, None) for line in lines], np.full(20, 0.95))
        costs.append(found.costs[0]), scores.append(found.scores[0])
    assert np.mean(costs) == pytest.approx(0, abs=3 * np.std(costs) / math.sqrt(300))
    assert np.std(costs) < 0.7 * np.std(scores)


def test_the_nested_error_is_right_on_random_labels_where_the_lowest_is_too_good():
    errors = []
    for seed in range(30):
        x = np.random.default_rng(seed).normal(size=(60, 10))
        model = AugmentedRidgeClassifier(30, level=[0, 0.5, 1, 2], copies=2, ridge=[1e-3, 1e-2, 0.1], random_state=seed)
        model.fit(x, np.arange(60) % 2)
        errors.append((model.cv_error_, model.nested_cv_error_))
    (lowest, nested), (lowest_se, nested_se) = np.mean(errors, 0), np.std(errors, 0) / math.sqrt(30)
    assert lowest < 0.5 - 3 * lowest_se and nested == pytest.approx(0.5, abs=3 * nested_se)
