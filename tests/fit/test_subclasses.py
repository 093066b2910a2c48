"""What a user overrides is used, or refused by name."""

import copy
import math

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, least_squares, problem

X, Y = problem(300, 6)
SETTING = {"activation": "relu", "teacher": ni.Teacher(), "samples_per_dim": 2, "features_per_sample": 1}
NOISE = ni.GaussianNoise(0.5)


class Squared(ni.RandomFeatures):
    def features(self, x, augmentation=None):
        return 3 * super().features(x, augmentation) ** 2


class WithInputs(ni.RandomFeatures):
    def features(self, x, augmentation=None):
        return torch.cat([super().features(x, augmentation), x], -1)


def patched(*sizes, **settings):
    model = ni.RandomFeatures(*sizes, **settings)
    model.features = lambda x, augmentation=None: torch.sin(x @ model.F)
    return model


@pytest.mark.parametrize("fit", [ni.fit_ridge, ni.fit_sgd])
@pytest.mark.parametrize("kind", [Squared, WithInputs, patched])
def test_the_reported_error_is_that_of_the_models_own_features(kind, fit):
    model = kind(6, 12, seed=0)
    result = fit(model, X, Y, ridge=0.1)
    assert result.train_error == pytest.approx((model(X) - Y).square().mean().item() / 2, rel=1e-9)
    w, _ = least_squares(model.features(X)[None], Y, 0.1)
    assert distance(model.readout, w) < (1e-9 if fit is ni.fit_ridge else 0.1)
    assert model.training
    other = kind(6, 12, seed=1)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(X), model(X))


def test_own_features_are_taken_of_the_noisy_copies():
    model, plain = Squared(6, 12, seed=0), ni.RandomFeatures(6, 12, seed=0)
    rows = 3 * ni.augmented_features(plain, X, augmentation=NOISE, copies=3) ** 2
    ni.fit_ridge(model, X, Y, augmentation=NOISE, copies=3)
    assert distance(model.readout, least_squares(rows, Y, 1e-3)[0]) < 1e-9


@pytest.mark.parametrize(
    "use",
    [
        lambda model: ni.fit_ridge(model, X, Y, augmentation=NOISE, copies=math.inf),
        lambda model: ni.penalty_matrix(model, NOISE),
        lambda model: ni.check_equivalence(model, NOISE),
    ],
)
def test_what_needs_the_plain_layer_refuses_own_features(use):
    model = Squared(6, 12, seed=0)
    with pytest.raises(ValueError, match=r"Squared.*overrides features"):
        use(model)
    assert not model.readout.any()


class Normalised(ni.RandomFeatures):
    def features(self, x, augmentation=None):
        return super().features(x / x.norm(dim=1, keepdim=True), augmentation) ** 2


@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=repr)
def test_the_copies_are_those_of_the_users_own_loop(augmentation):
    torch.manual_seed(0)
    model, x = Normalised(6, 12, seed=0), X[:1].expand(500, -1)
    ours = ni.augmented_features(model, x, augmentation=augmentation, copies=8).flatten(0, 1)
    theirs = model.features(x.repeat(8, 1), augmentation)
    for a, b in ((ours, theirs), (ours**2, theirs**2)):
        assert ((a.mean(0) - b.mean(0)).abs() <= 4.5 * ((a.var(0) + b.var(0)) / 4000).sqrt()).all()
    fit = {"augmentation": augmentation, "ridge": 0.1}
    sampled = ni.fit_ridge(model, X, Y, copies=50, **fit).objective
    assert ni.fit_sgd(model, X, Y, copies=math.inf, steps=200, **fit).objective == pytest.approx(sampled, rel=0.02)


def test_features_that_pass_over_the_augmentation_get_it_from_outside():
    model, plain = patched(6, 12, seed=0), ni.RandomFeatures(6, 12, torch.sin, seed=0)
    assert ni.fit_ridge(model, X, Y, augmentation=NOISE, copies=2) == ni.fit_ridge(
        plain, X, Y, augmentation=NOISE, copies=2
    )
    with pytest.raises(ValueError, match=r"Dropout.*overrides features"):
        ni.fit_ridge(model, X, Y, augmentation=ni.Dropout(0.2))


def test_a_forward_that_swaps_the_augmentation_is_refused():
    class Swapped(ni.RandomFeatures):
        def forward(self, x, augmentation=None):
            return super().forward(x, augmentation and ni.Dropout(0.5))

    with pytest.raises(ValueError, match="Swapped overrides forward"):
        ni.fit_ridge(Swapped(6, 12), X, Y, augmentation=NOISE)


@pytest.mark.parametrize("change", [lambda h: h - h.mean(0), lambda h: h + torch.randn_like(h)])
def test_features_that_are_not_a_function_of_one_sample_are_refused(change):
    class Batched(ni.RandomFeatures):
        def features(self, x, augmentation=None):
            return change(super().features(x, augmentation))

    with pytest.raises(ValueError, match=r"Batched.features is random.*other rows"):
        ni.fit_ridge(Batched(6, 12), X, Y)


@pytest.mark.parametrize("change", [torch.tanh, lambda out: out + 1e-6, lambda out: out.clamp(-5, 5)])
def test_a_changed_output_is_refused(change):
    class Changed(ni.RandomFeatures):
        def forward(self, x, augmentation=None):
            return change(super().forward(x, augmentation))

    hooked = ni.RandomFeatures(6, 12)
    hooked.register_forward_hook(lambda module, inputs, output: change(output))
    for model in (Changed(6, 12), hooked):
        with pytest.raises(ValueError, match="overrides forward"):
            ni.fit_ridge(model, X, Y)


def test_harmless_subclasses_keep_every_shortcut():
    class Logged(ni.RandomFeatures):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x)

    class Named(ni.GaussianNoise):
        stage = "input"

        def extra_repr(self):
            return "mine"

    own, plain = Logged(6, 12, seed=0, out_features=2), ni.RandomFeatures(6, 12, seed=0)
    limit = ni.fit_ridge(plain, X, Y, augmentation=NOISE, copies=math.inf)
    assert ni.fit_ridge(own, X, Y, augmentation=Named(0.5), copies=math.inf) == limit
    assert ni.theory.tune(Named, **SETTING) == ni.theory.tune(ni.GaussianNoise, **SETTING)


def test_a_replaced_activation_is_used():
    model = ni.RandomFeatures(6, 12, seed=0)
    model.activation = torch.tanh
    assert ni.fit_ridge(model, X, Y) == ni.fit_ridge(ni.RandomFeatures(6, 12, "tanh", seed=0), X, Y)


class ByForward(ni.GaussianNoise):
    def forward(self, values):
        return values.add_(2) if self.training else values


class ByPerturb(ni.GaussianNoise):
    def perturb(self, values, draw):
        return values + 2


class ByDraw(ni.GaussianNoise):
    def draw(self, shape, device, generator):
        return torch.full(shape, 4.0, device=device)


class ByStd(ni.GaussianNoise):
    @property
    def std(self):
        return 2 * self.level


def test_an_overridden_std_is_the_strength():
    model = ni.RandomFeatures(6, 12, seed=0)
    own, plain = (ni.fit_ridge(model, X, Y, augmentation=each, copies=2) for each in (ByStd(0.25), NOISE))
    assert own == plain


class OnFeatures(ni.GaussianNoise):
    stage = "features"


class Rescaled(ni.Dropout):
    rescales = True


def changed_instance(std):
    noise = ni.GaussianNoise(std)
    noise.stage = "features"
    return noise


def hooked(std):
    noise = ni.GaussianNoise(std)
    noise.register_forward_hook(lambda module, inputs, output: inputs[0] + 2)
    return noise


@pytest.mark.parametrize(
    "shift", [ByForward(0.5), ByForward(0), ByForward(0.5).eval(), ByPerturb(0.5), ByDraw(0.5), hooked(0.5)], ids=repr
)
@pytest.mark.quick_cases(2)
def test_an_overridden_perturbation_makes_the_copies(shift):
    model, x, mode = ni.RandomFeatures(6, 12, seed=0), X.clone(), shift.training
    expected, _ = least_squares(model.features(X + 2)[None], Y, 0.1)
    ni.fit_ridge(model, x, Y, augmentation=shift, copies=3, ridge=0.1)
    assert distance(model.readout, expected) < 1e-9
    ni.fit_sgd(model, x, Y, augmentation=shift, copies=math.inf, ridge=0.1, steps=500)
    assert distance(model.readout, expected) < 0.05
    assert torch.equal(x, X)
    assert shift.training == mode


@pytest.mark.parametrize("kind", [OnFeatures, changed_instance])
def test_an_overridden_stage_is_where_the_noise_goes(kind):
    model, state = ni.RandomFeatures(6, 12, "sign", seed=0), torch.get_rng_state()
    rows = ni.augmented_features(model, X, augmentation=kind(0.5), copies=4, seed=1)
    squares = (rows - model.features(X)).square().flatten()
    assert abs(squares.mean() - 0.25) < 4 * squares.std() / math.sqrt(len(squares))
    assert len(squares.unique()) > 0.99 * len(squares)  # no two copies or blocks share their noise
    ni.fit_ridge(model, X, Y, augmentation=kind(0.5), copies=4, seed=1)
    assert distance(model.readout, least_squares(rows, Y, 1e-3)[0]) < 1e-9
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kind", "member"),
    [
        (ByForward, "forward"),
        (ByPerturb, "perturb"),
        (ByDraw, "draw"),
        (ByStd, "std"),
        (OnFeatures, "stage"),
        (Rescaled, "rescales"),
        (changed_instance, "stage"),
        (hooked, "forward"),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda own: ni.fit_ridge(ni.RandomFeatures(6, 12), X, Y, augmentation=own, copies=math.inf),
        lambda own: ni.theory.predict(augmentation=own, ridge=1, **SETTING),
        lambda own: ni.theory.tune(own, **SETTING),
        lambda own: ni.theory.copies_needed(augmentation=own, ridge=1, **SETTING),
        lambda own: ni.theory.translate(own, ridge=1, **SETTING),
        lambda own: ni.theory.moments("relu", own),
        lambda own: ni.smoothed_activation("relu", own),
        lambda own: ni.penalty_matrix(ni.RandomFeatures(6, 12), own),
        lambda own: ni.check_equivalence(ni.RandomFeatures(6, 12), own),
    ],
)
def test_the_limit_and_the_theory_refuse_a_changed_augmentation(kind, member, use):
    own = kind(0.5)
    with pytest.raises(ValueError, match=f"{type(own).__name__} overrides {member}"):
        use(own)


def test_a_class_is_refused_by_tune_too():
    with pytest.raises(ValueError, match="ByPerturb overrides perturb"):
        ni.theory.tune(ByPerturb, **SETTING)


def test_tune_takes_an_instance_as_it_is():
    class ByVariance(ni.GaussianNoise):
        def __init__(self, variance):
            super().__init__(variance**0.5)

    assert ni.theory.tune(ByVariance(4), **SETTING) == ni.theory.tune(ni.GaussianNoise(2), **SETTING)


def test_a_subclass_can_state_its_own_law():
    class Doubled(ni.GaussianNoise):
        def perturb(self, values, draw):
            return super().perturb(values, 2 * draw)

        @classmethod
        def law(cls, level):
            return ni.GaussianNoise.law(2 * level)

    model = ni.RandomFeatures(6, 12, seed=0)
    for copies in (3, math.inf):
        own, plain = (ni.fit_ridge(model, X, Y, augmentation=each, copies=copies) for each in (Doubled(0.25), NOISE))
        assert own == plain


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"forward": lambda self, values: values[1:]}, "Own must keep the shape"),
        ({"forward": lambda self, values: values / 0}, "Own returned NaN"),
        ({"stage": "output"}, "unknown Own.stage 'output'"),
        (
            {"law": classmethod(lambda cls, level: ni.Dropout.law(0.5)._replace(std=1))},
            "Own.law returned .* may set only std",
        ),
        (
            {"stage": "features", "law": classmethod(lambda cls, level: ni.GaussianNoise.law(level))},
            "at stage 'features'",
        ),
    ],
)
def test_a_broken_augmentation_is_named(members, message):
    own = type("Own", (ni.GaussianNoise,), members)(0.5)
    with pytest.raises(ValueError, match=message):
        ni.fit_ridge(ni.RandomFeatures(6, 12), X, Y, augmentation=own, copies=math.inf if "law" in members else 2)


def test_the_theory_refuses_a_teacher_with_other_labels():
    class Cubic(ni.Teacher):
        def __call__(self, scores, generator=None):
            return scores**3

    with pytest.raises(ValueError, match="Cubic overrides __call__"):
        ni.theory.predict(ridge=1, **SETTING | {"teacher": Cubic("identity")})


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ("tanh", "relu", "activation=relu, but the state dict comes from a model with activation=tanh"),
        ("sign", "step", "activation=sign"),
        ("tanh", "erf", "activation=tanh"),
        (torch.nn.LeakyReLU(0.1), torch.nn.LeakyReLU(0.2), "another function"),
        (lambda h: h.sin(), lambda h: h.cos(), "another function"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_state_dict_of_another_activation_is_refused(saved, loading, message, nested):
    source, target = ni.RandomFeatures(6, 12, saved, seed=0), ni.RandomFeatures(6, 12, loading, seed=1)
    if nested:
        source, target = torch.nn.Sequential(source), torch.nn.Sequential(target)
    torch.save(source.state_dict(), "state.pt")
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(torch.load("state.pt"), strict=False)
    assert all(torch.equal(before[key], value) for key, value in target.state_dict().items())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_state_dict_loads_into_the_same_function_under_any_name(dtype):
    source = ni.RandomFeatures(6, 12, "tanh", seed=0)
    ni.fit_ridge(source, X, Y, ridge=0.1)
    state = copy.deepcopy(source).to(dtype).state_dict()
    target = torch.nn.Sequential(ni.RandomFeatures(6, 12, torch.nn.Tanh()))
    target[0].load_state_dict(state)
    target.load_state_dict(target.state_dict())
    np.testing.assert_allclose(target(X).detach(), source(X).detach(), atol=10 * torch.finfo(dtype).eps)
    assert set(state) == {"F", "readout"}


@pytest.mark.parametrize("kind", [torch.nn.PReLU, torch.nn.RReLU])
def test_an_activation_with_parameters_or_randomness_loads_its_own_state(kind):
    def network():
        activation = kind().double()
        return torch.nn.ModuleList([ni.RandomFeatures(6, 12, activation), activation])

    source, target = network(), network().eval()
    for parameter in source[1].parameters():
        parameter.data += 0.5
    before = torch.get_rng_state()
    target.load_state_dict(source.state_dict())
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(target[0].features(X), source.eval()[0].features(X))


def test_torchs_tools_still_take_the_model():
    phases = torch.linspace(0, 3, 12)
    model = ni.RandomFeatures(6, 12, lambda h: torch.cos(h + phases), seed=0)
    ni.fit_ridge(model, X, Y)
    with torch.device("meta"):
        empty = ni.RandomFeatures(6, 12, model.activation, seed=0)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(empty(X), model(X))
    assert torch.equal(torch.func.functional_call(model, model.state_dict(), (X,), strict=True), model(X))
    assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))


def test_a_newer_state_dict_is_refused():
    model = ni.RandomFeatures(6, 12)
    state = model.state_dict()
    state._metadata[""]["version"] = 3
    with pytest.raises(ValueError, match="upgrade"):
        model.load_state_dict(state)
