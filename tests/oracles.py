"""Slow, plain ways to get the right answers. They share no code with the package."""

import numpy as np
import torch
from scipy import optimize

import torch_noiseinj as ni

AUGMENTATIONS = [ni.GaussianNoise(0.5), ni.Dropout(0.3), ni.InvertedDropout(0.3), ni.InputDropout(0.2)]
NAMES = ["relu", "sign", "step", "tanh", "erf", "sigmoid", "softplus", "identity"]


def problem(samples, inputs, outputs=None, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((samples, inputs))
    shape = () if outputs is None else (outputs,)
    y = np.tanh(x @ rng.standard_normal((inputs, *shape)) / np.sqrt(inputs))
    return torch.tensor(x), torch.tensor(y + 0.3 * rng.standard_normal(y.shape))


def least_squares(features, y, ridge):
    """The minimum-norm minimiser on materialised (copies, samples, width) features, and its training error."""
    copies, samples, width = features.shape
    x = np.asarray(features, dtype=float).reshape(-1, width)
    y = np.concatenate([np.asarray(y)] * copies)
    stacked = np.vstack([x, np.sqrt(copies * samples * ridge) * np.eye(width)])
    w = np.linalg.lstsq(stacked, np.concatenate([y, np.zeros((width, *y.shape[1:]))]), rcond=None)[0]
    return w, np.sum((y - x @ w) ** 2) / (2 * len(x))


def distance(a, b):
    a, b = (np.asarray(torch.as_tensor(v).detach().cpu(), dtype=float) for v in (a, b))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def marchenko_pastur_rule(delta, count=400):
    """Eigenvalues and weights, by Gauss-Chebyshev quadrature of the density, with the atom at zero."""
    angle = np.arange(1, count + 1) * np.pi / (count + 1)
    kappa = 1 + delta + 2 * np.sqrt(delta) * np.cos(angle)
    weights = 2 * np.sin(angle) ** 2 / (count + 1) / kappa
    return np.append(kappa, 0), np.append(weights, max(0, 1 - 1 / delta))


def printed_saddle(mu, clean, teacher, copies, alpha, eta, ridge):
    """Equations 9 to 13 as the paper prints them (18 to 21 for infinite copies), solved with SciPy."""
    mu0, mt, mh, m2, m3 = mu
    g1, g2, g3 = teacher.moments
    delta, finite = alpha * eta, np.isfinite(copies)
    ell = copies if finite else 1
    kappa, weights = marchenko_pastur_rule(delta)
    t_1, theta = np.sqrt(delta * (weights @ kappa)), g3 / mu0 if mu0 else 0

    def parts(x, lam):
        t1, tau1, t2, tau2 = x if finite else (*x, 0, 1)
        share = t1 / (tau1 * ell) + t2 * (ell - 1) / (tau2 * ell) if finite else 1
        g = t1 / tau1 * (mt**2 * kappa + m2) + share * (mh**2 * kappa + m3) + lam
        e = weights @ (kappa / g)
        t_2 = delta / t_1**2 * e / (1 - mt**2 * t1 * delta / tau1 * e)
        t_3 = t1**2 / ell * (weights @ ((mt**2 * kappa + m2) / g))
        t_3 += finite * (t1**2 + t2**2) / ell**2 * (weights @ ((mh**2 * kappa + m3) / g))
        q = g2 * t1 * mt * t_1 * t_2 / (tau1 + t1 * mt**2 * t_1**2 * t_2)
        fit = g1 - 2 * mt * t_1 * q * g2 + (mt * t_1 * q) ** 2 + (mu0 * theta) ** 2 - 2 * mu0 * theta * g3
        cost = t1 / (2 * tau1) * fit + (tau1 * t1 + tau2 * t2 - t1**2 - t2**2) / (2 * ell)
        return cost + q**2 / (2 * t_2) - eta * t_3 / 2, q, t_2, t_3, share

    def gradient(log_x):
        return [parts(np.exp(log_x) + 1e-30j * e, ridge)[0].imag / 1e-30 for e in np.eye(len(log_x))]

    start = np.log(np.sqrt(ell) * np.array([0.5, 1.0, 0.3, 0.3] if finite else [0.5, 1.0]))
    found = optimize.root(gradient, start, tol=1e-13)
    assert np.abs(found.fun).max() < 1e-10
    x = np.exp(found.x)
    cost, q, t_2, t_3, share = parts(x, ridge)
    lam = ridge + 1e-30j
    _, _, shifted_2, shifted_3, _ = parts(x, lam)
    slope = (-(q**2) * (lam - 1 / shifted_2) - eta * shifted_3).imag / 1e-30
    v1, v2, v3, v4 = x[0] * mt**2 / x[1], x[0] * m2 / x[1], mh**2 * share, m3 * share
    beta = ((v1 * t_1**2 - v2 - v4 - ridge + 1 / t_2) * q**2 + eta * t_3 - (v2 + v4 + ridge) * slope) / (v1 + v3)
    mean, covariance = clean[0] * theta, clean[1] * t_1 * q
    variance = clean[1] ** 2 * beta + clean[3] * (q**2 + slope)
    if teacher.name == "sign":
        test = teacher.flip_prob + (1 - 2 * teacher.flip_prob) * np.arccos(covariance / np.sqrt(variance)) / np.pi
    else:
        test = g1 - 2 * g2 * covariance - 2 * g3 * mean + variance + mean**2
    return cost - ridge / 2 * (q**2 + slope), test
