"""Folders of images: their parts, their labels, and pixels of any depth."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import torch_noiseinj as ni
from runs import dataset, run

RNG = np.random.default_rng(0)
SHADES = RNG.uniform(0, 1, (24, 5, 7))
SHADES[0, 0, :2] = 0, 1
NAMES = ["ash", "oak"] * 12


def save(path, values, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **settings)


def save_all(pattern, images=None, rows=range(24)):
    for row in rows:
        save(
            pattern.format(row=row, name=NAMES[row]),
            (255 * SHADES[row]).astype(np.uint8) if images is None else images[row],
        )


def pixels_of(found):
    """In the order of SHADES."""
    order = np.argsort([int(Path(name).stem) for name in found.sources.index])
    return found.inputs.rows[order].reshape(24, *found.inputs.form.shape).numpy()


@pytest.mark.parametrize(
    ("suffix", "images", "step"),
    [
        ("png", (1023 * SHADES).round().astype(np.uint16), 1e-3),
        ("tif", (4095 * SHADES).round().astype(np.uint16), 2e-4),
        ("png", (30000 + 900 * SHADES).round().astype(np.uint16), 1e-3),
        ("tif", (2**20 * SHADES - 2**19).astype(np.int32), 1e-5),
        ("tif", SHADES.astype(np.float32), 1e-6),
        ("tif", (1e-3 * SHADES).astype(np.float32), 1e-6),
    ],
)
def test_deep_images_keep_their_levels_on_one_scale(suffix, images, step):
    save_all(f"a/{{name}}/{{row}}.{suffix}", images)
    np.testing.assert_allclose(pixels_of(dataset("images", path="a"))[:, 0], SHADES, atol=step)


def test_colour_images_of_16_bits_keep_their_levels():
    def chunk(kind, contents):
        return struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", zlib.crc32(kind + contents))

    colours = np.stack([SHADES, 1 - SHADES, SHADES**2], -1)
    for row, image in enumerate((1023 * colours).round().astype(">u2")):
        Path("a", NAMES[row]).mkdir(parents=True, exist_ok=True)
        parts = [(b"IHDR", struct.pack(">2I5B", 7, 5, 16, 2, 0, 0, 0))]
        parts += [(b"IDAT", zlib.compress(b"".join(b"\0" + line.tobytes() for line in image))), (b"IEND", b"")]
        Path("a", NAMES[row], f"{row}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in parts))
    np.testing.assert_allclose(pixels_of(dataset("images", path="a")), colours.transpose(0, 3, 1, 2), atol=1e-3)


def test_new_deep_images_get_the_scale_of_the_training_images():
    images = (400 + 20 * SHADES + 60 * (np.array(NAMES) == "oak")[:, None, None]).astype(np.uint16)
    save_all("a/train/{name}/{row}.png", images, range(16))
    save_all("a/test/{name}/{row}.png", images, range(16, 24))
    rows = run("data=images", "data.path=a", "methods=none", "num_features=20", "trials=1", "learning_curves=false")
    model = ni.load_model("out")
    assert rows.test_error[0] == 0 and model.predict("a/test/ash").tolist() == ["ash"] * 4
    assert model.predict(images).tolist() == model.predict([*map(Image.fromarray, images)]).tolist() == NAMES


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_sizes_are_taken_after_the_rotation(suffix):
    turned = Image.Exif()
    turned[0x0112] = 6
    for row, image in enumerate((255 * SHADES).astype(np.uint8)):
        settings = {"exif": turned} if row % 3 else {}
        save(f"a/{NAMES[row]}/{row}.{suffix}", np.rot90(image) if row % 3 else image, lossless=True, **settings)
    np.testing.assert_allclose(pixels_of(dataset("images", path="a"))[:, 0], SHADES, atol=1 / 255)


def test_a_file_with_damaged_tags_is_named():
    save_all("a/{name}/{row}.png")
    # An orientation, and a resolution whose type is text.
    entries = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + entries + bytes(4)
    save("a/ash/bad.jpg", np.zeros((7, 5), np.uint8), exif=exif)
    with pytest.raises(ValueError, match=r"'a/ash/bad.jpg' cannot be read \(its EXIF tags are damaged"):
        dataset("images", path="a")


@pytest.mark.parametrize(
    ("train", "test"), [("training_set", "test_set"), ("Train", "Valid"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_the_parts_are_found_under_their_usual_names(train, test):
    save_all(f"a/{train}/{{name}}/{{row}}.png", rows=range(16))
    save_all(f"a/{test}/{{name}}/{{row}}.png", rows=range(16, 24))
    found = dataset("images", path="a")
    assert (found.target.classes, len(found.target.y), len(found.test.y)) == (["ash", "oak"], 16, 8)


def test_train_can_be_a_class():
    save_all("a/train/{row}.png", rows=range(12))
    save_all("a/car/{row}.png", rows=range(12, 24))
    assert dataset("images", path="a").target.classes == ["car", "train"]


def test_parts_without_classes_are_refused_or_left_out():
    save_all("a/train/{name}.{row}.png")
    save_all("a/val/{row}.png", rows=range(4))
    with pytest.raises(ValueError, match="'train/', 'val/' in 'a' hold no classes"):
        dataset("images", path="a")
    save_all("a/train/{name}/{row}.png")
    found = dataset("images", path="a")
    assert found.test is None and any(line.startswith("Left out 'val/'") for line in found.description)


LABELS = pd.DataFrame({"id": range(24), "kind": NAMES}).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("spelling", "table", "keys"),
    [
        ("{}.png", "a/labels.csv", {}),
        ("{}", "labels.csv", {"target": "labels.csv"}),
        ("a\\pictures\\{}.png", "labels.csv", {"labels": "labels.csv", "target": "kind"}),
        ("./pictures/{}.png", "a/metadata.jsonl", {"target": "kind"}),
    ],
)
def test_a_table_labels_a_folder(spelling, table, keys):
    save_all("a/pictures/{row}.png")
    save("a/pictures/extra.png", np.zeros((5, 7), np.uint8))
    labels = LABELS.assign(id=LABELS.id.map(spelling.format))
    labels.to_json(table, orient="records", lines=True) if "json" in table else labels.to_csv(table, index=False)
    found = dataset("images", path="a", **keys)
    assert [found.target.classes[int(each > 0)] for each in found.target.y[:, 0]] == [
        NAMES[int(Path(name).stem)] for name in found.sources.index
    ]
    assert "Left out 1 images in 'a' without a label: 'extra.png'." in found.description


def test_one_table_gives_values_and_groups_to_both_parts():
    save_all("a/train/{row}.png", rows=range(16))
    save_all("a/test/{row}.png", rows=range(16, 24))
    LABELS.assign(age=LABELS.id + 0.5, tree=LABELS.id // 3).to_csv("a/labels.csv", index=False)
    found = dataset("images", path="a", target="age", group="tree")
    assert found.test.y[:, 0].tolist() == (np.arange(16, 24) + 0.5).tolist() and found.units.size == 6
    assert found.test.in_training_group.tolist() == [True] * 2 + [False] * 6


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS.replace({"id": {3: 99}}), r"has '99' in line \d+, but there is no such image"),
        (pd.concat([LABELS, LABELS[:1]]), "in line 26 for the second time"),
        (LABELS.assign(id="none"), "no column of labels.csv names the images"),
        (LABELS.assign(other="x"), "set data.target to the column"),
    ],
)
def test_a_table_that_does_not_fit_its_folder_is_refused(labels, message):
    save_all("a/{row}.png")
    labels.to_csv("a/labels.csv", index=False)
    with pytest.raises(ValueError, match=message):
        dataset("images", path="a")
