import gzip
import io
import pickle
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from PIL import Image
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from runs import dataset, noiseinj, run, source_of, table
from torch_noiseinj._util.trees import merged
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.data.given import Images
from torch_noiseinj.data.readers.images import common_shape, read_images
from torch_noiseinj.data.target import target_of_array
from torch_noiseinj.store.configuration import parse_config

QUICK = ["num_features=20", "copies=2", "trials=2", "learning_curves=false", "device=cpu"]


def bars(count, seed=0):
    """Images of 8 by 6 pixels, with a bright left half, right half or top. The classes are in order."""
    y = np.arange(count) * 3 // count
    x = np.random.default_rng(seed).integers(0, 100, (count, 8, 6), dtype=np.uint8)
    for image, label in zip(x, y, strict=True):
        image[[np.s_[:, :3], np.s_[:, 3:], np.s_[:3]][label]] += 150
    return x, y


(X, Y), (X_TEST, Y_TEST) = bars(36), bars(12, 1)


def write_folder(folder, x, y):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, str(label), f"{number:02d}.PNG"))


def write_idx(name, array):
    contents = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    Path(name).write_bytes(gzip.compress(contents) if name.endswith(".gz") else contents)


@pytest.fixture
def files():
    Path("idx").mkdir()
    for part, idx, suffix, x, y in [("train", "train", ".gz", X, Y), ("test", "t10k", ".gz", X_TEST, Y_TEST)]:
        write_folder(f"both/{part}", x, y)
        write_idx(f"idx/{idx}-images-idx3-ubyte{suffix}", x)
        write_idx(f"idx/{idx}-labels-idx1-ubyte{suffix}", y)
        np.save(f"X_{part}.npy", x[..., None])
        np.save(f"y_{part}.npy", y[:, None])
        np.savez(f"{part}.npz", images=x[:, None] / np.float32(255), labels=np.eye(3)[y])
        torch.save((torch.tensor(x).float(), torch.tensor(y)), f"{part}.pt")
    np.savez("keras.npz", x_train=X, y_train=Y, x_test=X_TEST, y_test=Y_TEST)
    Path("both/train/0/.DS_Store").write_text("")


def source(**data):
    return Images(parse_config(merged(default_keys("images"), {"data": data})).source)


@pytest.mark.parametrize(
    "paths",
    [
        "both",
        "both/train both/test",
        "idx",
        "keras.npz",
        "X_train.npy X_test.npy",
        "train.npz test.npz",
        "train.pt test.npz",
    ],
)
def test_every_kind_of_file_gives_the_same_samples(paths, files):
    found = source(**dict(zip(("path", "test_path"), paths.split(), strict=False)))
    everything, split = found.all_rows(0), found.split(0, None)
    assert (found.form.shape, [*map(str, everything.classes)]) == ((1, 8, 6), ["0", "1", "2"])
    for x, y, expected, labels in [(*everything[:2], X, Y), (split.x_test, split.y_test, X_TEST, Y_TEST)]:
        np.testing.assert_allclose(x, expected.reshape(len(x), -1) / 255, atol=1e-7)
        assert y.argmax(1).tolist() == labels.tolist()


def test_image_files_are_read_as_they_look():
    picture = Image.fromarray(np.repeat(np.arange(48, dtype=np.uint8).reshape(8, 6, 1) * 5, 3, 2))
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.save("plain.png")
    picture.convert("L").save("grey.bmp")
    picture.convert("P", palette=Image.Palette.ADAPTIVE).save("palette.gif")
    picture.rotate(90, expand=True).save("turned.png", exif=turned)
    Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257).save("deep.png")
    paths = sorted(Path().iterdir())
    for image in read_images(paths, (3, 8, 6)).values:
        np.testing.assert_allclose(255 * image, np.asarray(picture).transpose(2, 0, 1), atol=1e-4)
    assert common_shape(paths, None)[0] == (3, 8, 6) and common_shape(paths, 4)[0] == (3, 4, 4)
    Image.new("RGBA", (6, 8), (0, 0, 0, 0)).save("clear.png")
    assert (read_images([Path("clear.png")], (3, 8, 6)).values == 255).all()


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.arange(300) % 50, list(range(50))),
        (np.arange(300) % 50 + 18, None),
        (np.arange(300) % 2 * 2.0 - 1, [-1, 1]),
        (np.linspace(0, 1, 300), None),
        (np.array([b"b", b"a"] * 150), ["a", "b"]),
        (np.eye(300)[:, :2], None),
    ],
)
def test_targets_are_classes_or_values(y, classes):
    assert target_of_array(y, 300, "auto", lambda: np.empty((300, 0)), has_test=False).classes == classes


def test_the_model_of_an_image_run_predicts_new_images(files, capsys):
    rows = run("data=images", "data.path=both", "methods=[none,shift,flip]", "flip.probability=0.5", *QUICK)
    errors = rows.set_index("method").test_error
    assert errors["none"] < 0.1 < errors["flip"]  # which makes left and right alike
    Path("new").mkdir()
    Image.fromarray(X_TEST[0]).convert("RGB").resize((60, 80)).save("new/=left.jpg")
    Image.fromarray(X_TEST[5]).save("new/right.png")
    capsys.readouterr()
    noiseinj("predict", "out", "new")
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).to_numpy().tolist() == [
        ["'=left.jpg", 0],
        ["right.png", 1],
    ]
    model = pickle.loads(pickle.dumps(ni.load_run("out").best))
    expected = model.predict(X_TEST)
    assert (expected == Y_TEST.astype(str)).mean() > 0.9
    for same in ("both/test", "X_test.npy", "test.npz", X_TEST / 255, [Image.fromarray(each) for each in X_TEST]):
        assert model.predict(same).tolist() == expected.tolist()
    with pytest.raises(ValueError, match=r"like \(1, 8, 6\), got \(1, 6, 8\)"):
        model.predict(X_TEST.transpose(0, 2, 1))


def test_arrays_keep_their_shape_and_identity_features_are_a_linear_model():
    rng = np.random.default_rng(0)
    x, y = rng.normal(3, 2, (60, 2, 5, 2)), rng.normal(size=(60, 2))
    np.savez("a.npz", x=x, depth=y)
    run(
        "data=arrays",
        "data.path=a.npz",
        "data.target=depth",
        "data.scaling=each",
        "features=identity",
        "ridge=0.1",
        "methods=none",
        *QUICK,
    )
    scaled = ((x - x.mean(0)) / x.std(0)).reshape(60, -1)
    np.testing.assert_allclose(ni.load_model("out/model.npz").predict(x), Ridge(6).fit(scaled, y).predict(scaled))


@pytest.mark.parametrize(("path", "sizes"), [("train.npz", (18, 6)), ("keras.npz", (24, 9))])
def test_each_trial_draws_its_own_rows_up_to_the_limit(path, sizes, files):
    rows = run("data=images", f"data.path={path}", "data.max_rows=24", "data.max_test_rows=9", "methods=none", *QUICK)
    splits = table("out/splits.csv")
    drawn = [splits.position[splits[f"trial_{index}"] == "train"] for index in range(2)]
    assert set(drawn[0]) != set(drawn[1])
    assert np.bincount(Y[drawn[0]]).tolist() == [sizes[0] // 3] * 3
    assert (rows.samples[0], len(source_of().split(0, None).x_test)) == sizes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data=images data.path=broken", r"image 'broken/1/cut.png' cannot be read.*Nor can 1 more: 'empty.jpg'"),
        ("data=images data.path=both/train/0", "a folder of images for each class"),
        ("data=images data.path=lone.npy", "no targets; set data.target"),
        ("data=images data.path=X_train.npy data.target=y_test.npy", r"36 samples.*\(12, 1\)"),
        ("data=images data.path=flat.npz", "images must have the shape"),
        ("data=images data.path=deep.npz", r"reaches 2.49e\+03|pixels must be in"),
        (
            "data=images data.path=train.npz data.test_path=both/test",
            "a test sample has the class '0'.*of the type int and not str",
        ),
        ("data=images data.path=cut-images-idx3-ubyte", "cannot read cut-images"),
        ("data=arrays data.path=object.pt", "only tensors"),
        ("data=arrays data.path=flat.npz methods=shift", "shift needs images"),
        ("data=arrays data.path=train.npz data.test_path=flat.npz", r"test part: its samples have the shape \(48,\)"),
        ("data=table data.path=train.npz", "data=images"),
        ("data=images data.path=train.npz data.max_rows=4", "data.max_rows leaves 3 rows"),
        ("data.max_rows=40", "not for data=synthetic"),
    ],
)
@pytest.mark.quick_cases(4)
def test_what_cannot_be_read_is_named(arguments, message, files):
    write_folder("broken", X, Y)
    Path("broken/1/cut.png").write_bytes(Path("broken/0/00.PNG").read_bytes()[:20])
    Path("broken/2/empty.jpg").write_bytes(b"")
    Path("cut-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 5, 8, 6))
    np.save("lone.npy", X)
    np.savez("flat.npz", x=X.reshape(36, -1), y=Y)
    np.savez("deep.npz", x=X * 10.0, y=Y)
    torch.save(Path("x"), "object.pt")
    with pytest.raises(SystemExit, match=message):
        run(*arguments.split(), *QUICK)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("shape", "features", "scaling"), [((4,), "random", "each"), ((4,), "identity", "each"), ((2, 2), "random", "none")]
)
@pytest.mark.quick_cases(1)
def test_a_file_of_arrays_is_scaled_as_compare_scales_them(shape, features, scaling, capsys):
    x = np.random.default_rng(0).normal(size=(80, 4))
    y, x = x[:, 0] > 0, (x * [1e-4, 1e4, 1, 1]).reshape(80, *shape)
    np.savez("a.npz", x=x, y=y)
    command = ["data=arrays", "data.path=a.npz", "methods=none", f"features={features}", *QUICK]
    keys = {"features": features, "trials": 2, "learning_curves": False, "num_features": 20}
    error = run(*command).test_error[0]
    assert error == pytest.approx(ni.compare(x, y, ["none"], **keys).table.test_error[0])
    assert (error < 0.2) == (scaling == "each") and source_of().options.data.scaling == scaling
    assert run(*command, "data.scaling=none", out="unscaled").test_error[0] > 0.3
    capsys.readouterr()
    assert run(*command, "trials=3").trials[0] == 3
    run(*command, "seed=1", out="out/beside")
    assert "data.scaling" not in capsys.readouterr().err


def test_the_arrays_of_a_matlab_file_are_read_though_it_holds_an_object():
    scipy.io.savemat("a.mat", {"X": X.reshape(36, -1), "y": Y}, do_compression=False)

    def element(kind, contents):
        return struct.pack("<II", kind, len(contents)) + contents + bytes(-len(contents) % 8)

    # A variable of MATLAB's class 17, in which it stores objects such as strings and tables.
    inner = element(6, struct.pack("<II", 13, 0)) + element(5, struct.pack("<ii", 1, 1)) + element(1, b"")
    names = b"".join(element(1, name) for name in (b"note", b"MCOS", b"string"))
    opaque = element(6, struct.pack("<II", 17, 0)) + names + element(14, inner + element(6, struct.pack("<I", 1)))
    with open("a.mat", "ab") as file:
        file.write(element(14, opaque))
    assert any(isinstance(each, scipy.io.matlab.MatlabOpaque) for each in scipy.io.loadmat("a.mat").values())
    assert dataset("arrays", path="a.mat").inputs.rows.tolist() == X.reshape(36, -1).tolist()
    assert dataset("table", path="a.mat").inputs.frame.shape == (36, 48)


def test_avif_images_are_read():
    Image.fromarray(np.full((8, 6), 200, np.uint8)).save("a.avif")
    np.testing.assert_allclose(read_images([Path("a.avif")], (1, 8, 6)).values, 200, atol=2)
