import csv
import math
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy import integrate

import torch_noiseinj as ni
from oracles import NAMES, printed_saddle
from torch_noiseinj.augment import METHODS, make_augmentation
from torch_noiseinj.theory import moments, predict, saddle

SIGN = ni.Teacher("sign", flip_prob=0.1)
SETTING = {"activation": "relu", "teacher": SIGN, "samples_per_dim": 2, "features_per_sample": 1.5, "ridge": 1e-3}


def reference(name):
    with open(Path(__file__).parents[1] / "reference" / name) as file:
        return list(csv.DictReader(file))


def test_moments_match_the_reference_table():
    rows = reference("moments.csv")
    assert len(rows) == 64
    for row in rows:
        found = moments(row["activation"], make_augmentation(row["method"], float(row["level"])))
        assert found == pytest.approx([float(row[key]) for key in found._fields], rel=1e-9, abs=0), row


def test_predictions_match_the_reference_table():
    rows = reference("theory.csv")
    assert len(rows) == 261
    for row in rows:
        noise = {"flip_prob" if row["teacher"] == "sign" else "noise_std": float(row["label_noise"])}
        found = predict(
            activation=row["activation"],
            teacher=ni.Teacher(row["teacher"], **noise),
            augmentation=make_augmentation(row["method"], float(row["level"])),
            **{key: float(row[key]) for key in ("copies", "samples_per_dim", "features_per_sample", "ridge")},
        )
        expected = float(row["train_error"]), float(row["test_error"])
        assert (found.train_error, found.test_error) == pytest.approx(expected, rel=1e-6, abs=1e-10), row


@pytest.mark.parametrize(
    ("activation", "std", "teacher", "copies", "alpha", "eta", "ridge"),
    [
        ("sign", 0.5, SIGN, 3, 2, 0.8, 1e-2),
        ("sign", 0.5, SIGN, 2, 2, 2, 1e-2),
        ("relu", 1.0, ni.Teacher("relu", noise_std=0.1), 5, 1.5, 2, 1e-3),
        ("tanh", 10.0, ni.Teacher("identity"), 20, 3, 0.2, 0.1),
        ("softplus", 0.7, ni.Teacher("relu"), math.inf, 2, 1, 1e-3),
        ("step", 2.0, SIGN, math.inf, 0.5, 3, 1e-4),
    ],
)
def test_predictions_match_the_printed_saddle(activation, std, teacher, copies, alpha, eta, ridge):
    noise = ni.GaussianNoise(std)
    expected = printed_saddle(moments(activation, noise), moments(activation), teacher, copies, alpha, eta, ridge)
    found = predict(
        activation=activation,
        teacher=teacher,
        augmentation=noise,
        copies=copies,
        samples_per_dim=alpha,
        features_per_sample=eta,
        ridge=ridge,
    )
    assert (found.train_error, found.test_error) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("std", [1e-3, 1e-2, 0.3, 3, 10, 100])
@mp.workdps(50)
def test_moments_match_the_arcsine_kernels_from_faint_to_loud_noise(std):
    d = mp.mpf(std)
    v, pi = 1 + d**2, mp.pi
    angle = mp.acos(1 / v)
    kernels = {  # μ0, μ̃1, E σ(x1)σ(x2), E σ(x1)²
        "sign": (0, mp.sqrt(2 / pi / v), 2 / pi * mp.asin(1 / v), 1),
        "relu": (mp.sqrt(v / 2 / pi), 0.5, v / 2 / pi * (mp.sin(angle) + (pi - angle) / v), v / 2),
        "erf": (0, 2 / mp.sqrt(pi * (1 + 2 * v)), *(2 / pi * mp.asin(2 * c / (1 + 2 * v)) for c in (1, v))),
    }
    for name, (mu0, mu1, across, square) in kernels.items():
        expected = [mu0, mu1, d * mu1, across - mu0**2 - mu1**2, square - across - (d * mu1) ** 2]
        found = moments(name, ni.GaussianNoise(std))
        assert found == pytest.approx([float(value) for value in expected], rel=1e-8, abs=0), name


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda h: (h > 0.3).double(), [0.3]),
        (lambda h: h.clamp(-0.7, 1.2), [-0.7, 1.2]),
        (torch.nn.functional.elu, [0]),
        (torch.nn.LeakyReLU(0.2, inplace=True), [0]),
        (torch.nn.functional.gelu, []),
        (lambda h: torch.tanh(15 * h), [0]),
    ],
)
def test_callables_are_integrated_wherever_they_break(function, breaks):
    def mean(power, moment, scale):
        def integrand(z):
            value = float(function(torch.tensor(scale * z, dtype=torch.float64)))
            return value**power * z**moment * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)

        return integrate.quad(integrand, -10, 10, points=[b / scale for b in breaks], epsabs=1e-12)[0]

    for std in (0, 0.5):
        scale = math.hypot(1, std)
        mu = moments(function, ni.GaussianNoise(std))
        power = mu.mu0**2 + mu.mu1_shared**2 + mu.mu1_copy**2 + mu.mu2_sq + mu.mu3_sq
        expected = mean(1, 0, scale), mean(1, 1, scale) / scale, mean(2, 0, scale)
        assert (mu.mu0, mu.mu1_shared, power) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["relu", "sign", "tanh", "softplus"])
def test_a_callable_gives_the_moments_of_its_name(name):
    function = {"softplus": torch.nn.functional.softplus}.get(name) or getattr(torch, name)
    for std in (1e-3, 0.5, 10):
        noise = ni.GaussianNoise(std)
        assert moments(function, noise) == pytest.approx(moments(name, noise), rel=1e-6, abs=0)


@mp.workdps(80)
def precise(mu, clean, teacher, copies, alpha, eta, ridge):
    """The two-unknown system in 80 digits, with derivatives in place of the second-order closed forms."""
    mu0, mt, mh, m2, m3, alpha, eta, ridge = map(mp.mpf, (*mu, alpha, eta, ridge))
    (g1, g2, g3), r, delta = teacher.moments, 1 / mp.mpf(copies), alpha * eta
    gam, s, kappa, one = (mh**2, m3), (mt**2 + r * mh**2, m2 + r * m3), (1, 0), (0, 1)

    def first(p, u, q=(0, 0), t=0):
        a, b = (u[0] * s[i] + u[1] * (1 - r) * gam[i] + i * ridge + t * q[i] for i in (0, 1))
        x = b / a
        s0 = (mp.sqrt((1 - delta + x) ** 2 + 4 * delta * x) - (1 - delta + x)) / (2 * delta * x)
        return (p[0] * (1 - x * s0) + p[1] * s0) / a

    def second(p, q, u):
        return (first(p, u, q, -mp.mpf("1e-40")) - first(p, u, q, mp.mpf("1e-40"))) / mp.mpf("2e-40")

    def jacobian(u, k1, k2, share):
        rows = [[k1 * second(s, s, u), k1 * share * second(s, gam, u)]]
        return mp.eye(2) - mp.matrix([*rows, [k2 * second(s, gam, u), k2 * share * second(gam, gam, u)]])

    u = mp.matrix([1, 1])
    for _ in range(100):
        t = mp.matrix([1 / (1 + eta * first(s, u)), 1 / (1 + eta * r * first(gam, u))])
        step = mp.lu_solve(jacobian(u, eta * t[0] ** 2, eta * r * t[1] ** 2, 1 - r), u - t)
        u -= step
        if max(abs(step[0] / u[0]), abs(step[1] / u[1])) < 1e-18:
            break
    theta, c = g3 / mu0 if mu0 else 0, u[0] * g2 * mt
    m, k1, k2 = c * delta * first(kappa, u), eta * u[0] ** 2, eta * u[1] ** 2 * r * (1 - r)
    signal = [c**2 * delta * second(p, kappa, u) for p in (s, gam, kappa, one)]
    rhs = [g1 - mu0 * theta * g3 - 2 * g2 * mt * m + signal[0], signal[1]]
    e1, e2 = mp.lu_solve(jacobian(u, k1, k2, 1).T, rhs)
    q = [
        b + k1 * e1 * second(p, s, u) + k2 * e2 * second(p, gam, u)
        for b, p in zip(signal[2:], (kappa, one), strict=True)
    ]
    v, mean = clean[1] ** 2 * q[0] + clean[3] * q[1], clean[0] * theta
    test = g1 - 2 * g2 * clean[1] * m - 2 * g3 * mean + v + mean**2
    if teacher.classifies:
        test = teacher.flip_prob + (1 - 2 * teacher.flip_prob) * mp.acos(clean[1] * m / mp.sqrt(v)) / mp.pi
    return float((u[0] ** 2 * e1 + (1 - r) * u[1] ** 2 * e2) / 2), float(test)


@pytest.mark.parametrize("seed", range(60))
def test_extreme_settings_keep_their_precision(seed):
    rng = np.random.default_rng(seed)
    name, method = NAMES[seed % 8], METHODS[seed % 5]
    level = rng.choice([1e-3, 0.03, 1, 10] if method == "noise" else [1e-3, 0.5, 0.95])
    teacher = [SIGN, ni.Teacher("relu", noise_std=0.1), ni.Teacher("identity", noise_std=0.3)][seed % 3]
    copies, alpha = rng.choice([1, 2, 7, math.inf]), rng.choice([0.3, 1, 4])
    eta = rng.choice([1, min(copies, 50), 1 / alpha, rng.uniform(0.05, 20)])  # mostly on a peak
    ridge, augmentation = rng.choice([1e-12, 1e-8, 1e-3, 100]), make_augmentation(method, level)
    expected = precise(moments(name, augmentation), moments(name), teacher, copies, alpha, eta, ridge)
    found = predict(
        activation=name,
        teacher=teacher,
        augmentation=augmentation,
        copies=copies,
        samples_per_dim=alpha,
        features_per_sample=eta,
        ridge=ridge,
    )
    assert (found.train_error, found.test_error) == pytest.approx(expected, rel=1e-6, abs=1e-10)


@pytest.mark.parametrize("copies", [1, 3])
def test_the_ridgeless_peak_is_infinite(copies):
    peak = SETTING | {"augmentation": ni.GaussianNoise(0.5), "copies": copies, "ridge": 0}
    peak["features_per_sample"] = copies * np.array([0.99, 1, 1.01])
    regression = predict(**peak | {"teacher": ni.Teacher("relu")})
    assert np.isinf(regression.test_error).tolist() == [False, True, False]
    assert (regression.train_error == 0).tolist() == [False, True, True]
    assert predict(**peak).test_error[1] == 0.5


def test_linear_least_squares_has_its_textbook_error():
    linear = {"activation": "identity", "teacher": ni.Teacher("identity", noise_std=0.5), "ridge": 0}
    found = predict(**linear, samples_per_dim=4, features_per_sample=1)
    assert (found.train_error, found.test_error) == pytest.approx((0.25 * 0.75 / 2, 0.25 * 4 / 3))


def test_numbers_broadcast():
    levels, copies, ridges = np.array([0, 0.3])[:, None, None], [[1], [4], [math.inf]], [0, 1e-3, 1, 10]
    grid = predict(**SETTING | {"ridge": ridges}, augmentation=ni.Dropout(levels), copies=copies)
    assert grid.test_error.shape == grid.train_error.shape == (2, 3, 4)
    for i, j, k in np.ndindex(2, 3, 4):
        one = predict(**SETTING | {"ridge": ridges[k]}, augmentation=ni.Dropout(levels[i, 0, 0]), copies=copies[j][0])
        assert isinstance(one.test_error, float)
        assert one.test_error == pytest.approx(grid.test_error[i, j, k], rel=1e-10)


def test_the_spectrum_of_a_gaussian_matrix_gives_marchenko_pastur():
    matrix = ni.RandomFeatures(300, 900, seed=0).F
    setting = SETTING | {"augmentation": ni.GaussianNoise(0.5), "copies": 4}
    found = predict(**setting, spectrum=torch.linalg.eigvalsh(matrix.T @ matrix))
    assert found.test_error == pytest.approx(predict(**setting).test_error, rel=2e-3)


def test_a_flat_spectrum_predicts_fits_with_an_orthogonal_matrix():
    generator, teacher = torch.Generator().manual_seed(0), ni.Teacher("identity", noise_std=0.3)
    fit, errors = {"augmentation": ni.GaussianNoise(0.5), "copies": 3, "ridge": 1e-2}, []
    for seed in range(20):
        matrix = torch.linalg.qr(torch.randn(200, 200, generator=generator)).Q
        x = torch.randn(2400, 200, generator=generator)
        y, model = teacher(x[:, 0], generator), ni.RandomFeatures(matrix=matrix, activation="tanh")
        ni.fit_ridge(model, x[:400], y[:400], seed=seed, **fit)
        errors.append((model(x[400:]) - y[400:]).square().mean().item())
    setting = fit | {"activation": "tanh", "teacher": teacher, "samples_per_dim": 2, "features_per_sample": 0.5}
    bound = 4 * np.std(errors, ddof=1) / math.sqrt(20)
    assert abs(np.mean(errors) - predict(**setting, spectrum=np.ones(200)).test_error) < bound
    assert abs(np.mean(errors) - predict(**setting).test_error) > bound


def test_no_convergence_raises(monkeypatch):
    monkeypatch.setattr(saddle, "MAX_STEPS", 2)
    with pytest.raises(ni.NumericalError, match="did not converge"):
        predict(**SETTING)


def test_broken_assumptions_warn():
    with pytest.warns(ni.AssumptionWarning, match="even"):
        assert predict(**SETTING | {"activation": torch.abs}).test_error == pytest.approx(0.5)
    with pytest.warns(ni.AssumptionWarning, match="zeros"):
        predict(**SETTING, spectrum=[3.0, 3.0])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ridge", -1),
        ("ridge", math.nan),
        ("copies", 0),
        ("copies", 2.5),
        ("samples_per_dim", 0),
        ("features_per_sample", math.inf),
        ("activation", "rellu"),
        ("teacher", "sign"),
        ("augmentation", ni.Dropout),
        ("spectrum", [-1, 3]),
    ],
)
def test_bad_arguments_are_named(key, value):
    with pytest.raises(ValueError, match=key):
        predict(**SETTING | {key: value})
