import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

import torch_noiseinj as ni
from oracles import distance
from runs import run

QUICK = ["features=pretrained", "copies=2", "trials=2", "learning_curves=false", "device=cpu"]
PHOTO = np.array(Image.fromarray(load_sample_image("china.jpg")).resize((320, 213)))
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def own_features(transformers, name, pooled):
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(PHOTO, return_tensors="pt")
    output = transformers.AutoModel.from_pretrained(name)(**pixels)
    return output.pooler_output.flatten(1) if pooled else output.last_hidden_state[:, 0]


@pytest.mark.slow
def test_an_image_model_in_a_folder_has_its_own_preprocessing(transformers):
    torch.manual_seed(0)
    transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, **SMALL)
    ).save_pretrained("vit")
    settings = {
        "size": {"shortest_edge": 40},
        "crop_size": 32,
        "image_mean": [0.2, 0.4, 0.6],
        "image_std": [0.2, 0.3, 0.1],
    }
    transformers.BitImageProcessorPil(**settings).save_pretrained("vit")
    found = ni.FrozenFeatures.pretrained("vit").features(PHOTO[None])
    assert distance(found, own_features(transformers, "vit", pooled=False)) < 0.01  # the processor rounds its pixels

    x, y = load_digits(n_class=2, return_X_y=True)
    np.savez("d.npz", x=x[:80].reshape(-1, 8, 8) / 16, y=y[:80])
    run("data=images", "data.path=d.npz", "pretrained.name=vit", "pretrained.image_size=16", "methods=none", *QUICK)
    assert (ni.load_model("out/model.npz").predict(x[80:].reshape(-1, 8, 8) / 16) == y[80:]).mean() > 0.9
    with pytest.raises(SystemExit, match="needs data=images"):
        run("data=digits", "pretrained.name=vit", *QUICK, out="table")


@pytest.mark.slow
def test_a_text_model_reads_a_column(transformers):
    model = small_bert(transformers, "bert")
    found = ni.FrozenFeatures.pretrained("bert").features(["good", "bad film film"])
    assert distance(found[0], model(torch.tensor([[2, 5, 3]])).last_hidden_state[0].mean(0)) < 1e-5

    texts = [("good" if number % 2 else "bad") + " film" * (number % 5) for number in range(40)]
    pd.DataFrame({"review": texts, "stars": 3, "liked": ["no", "yes"] * 20}).to_csv("t.csv", index=False)
    data = "data=table", "data.path=t.csv", "data.target=liked", "data.text=review", "pretrained.name=bert"
    assert run(*data, "methods=[none,inverted_dropout]", *QUICK).test_error.tolist() == [0, 0]
    assert ni.load_model("out/model.npz").predict(pd.DataFrame({"review": ["bad", "good"]})).tolist() == ["no", "yes"]
    assert run(*data, *QUICK, out="default").method.tolist() == ["none", "inverted_dropout", "feature_noise"]
    probe = run("experiment=probe", *data, "features=pretrained", "trials=1", out="probe")
    assert probe.test_error.tolist() == [0, 0, 0, 0]


def small_bert(transformers, folder, dtype=torch.float32):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **SMALL)).eval().to(dtype)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return model


def test_a_checkpoint_in_half_precision_runs_in_float32(transformers):
    model = small_bert(transformers, "half", torch.bfloat16).float()
    found = ni.FrozenFeatures.pretrained("half").features(["good", "bad film film"])
    assert distance(found[0], model(torch.tensor([[2, 5, 3]])).last_hidden_state[0].mean(0)) < 1e-5


def test_a_layer_of_a_text_encoder_is_perturbed_alike_in_any_batch(transformers):
    small_bert(transformers, "bert")
    probe, noise = ni.FrozenFeatures.pretrained("bert"), ni.AtLayer("encoder.layer.0.attention", ni.Dropout(0.5))
    texts = ["good film", "bad film film film film", "film"]
    among_long, among_short = (
        ni.augmented_features(probe, some, augmentation=noise, copies=2, seed=0) for some in (texts, texts[::2])
    )
    assert distance(among_long[0], probe.features(texts)) > 1e-3 and distance(*among_long) > 1e-3
    assert distance(among_long[:, 0], among_short[:, 0]) < 1e-5


def test_an_unknown_model_is_named(transformers):
    Path("empty").mkdir()
    for name in ("empty", "no such model"):
        with pytest.raises(ValueError, match=f"cannot load the pretrained model '{name}'"):
            ni.FrozenFeatures.pretrained(name)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"pip install 'torch_noiseinj\[pretrained\]'"):
        run("data=digits", "pretrained.name=facebook/dinov2-small", *QUICK)


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "pooled"),
    [("facebook/dinov2-small", True), ("microsoft/resnet-50", True), ("google/vit-base-patch16-224", False)],
)
def test_real_image_models_give_their_own_features(transformers, name, pooled):
    assert (
        distance(ni.FrozenFeatures.pretrained(name).features(PHOTO[None]), own_features(transformers, name, pooled))
        < 0.05
    )


@pytest.mark.downloads
def test_noise_makes_a_real_model_robust():
    x, y = load_digits(return_X_y=True)
    probe = ni.FrozenFeatures.pretrained("facebook/dinov2-small", image_size=56)
    settings = {"test_std": [0, 0.3], "copies": 4, "trials": 2, "learning_curves": False}
    result = ni.compare(
        x[:300].reshape(-1, 8, 8) / 16, y[:300], {"noise": ni.GaussianNoise(0.3)}, features=probe, **settings
    )
    plain, _, fragile, robust = result.table.test_error
    assert plain < 0.2 and robust < fragile - 0.1


@pytest.mark.downloads
def test_a_real_text_model_knows_what_is_alike():
    texts = ["The cat sleeps.", "A kitten is napping.", "Interest rates rose."]
    cat, kitten, rates = ni.FrozenFeatures.pretrained("sentence-transformers/all-MiniLM-L6-v2").features(texts)
    assert torch.cosine_similarity(cat, kitten, 0) > 0.5 > 0.2 > torch.cosine_similarity(cat, rates, 0)


def saved_image_model(transformers, model, processor):
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return ni.FrozenFeatures.pretrained("model").network


def tiny_vit(transformers):
    return transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ConvNext", {"size": {"shortest_edge": 64}}),
        ("EfficientNet", {"size": {"height": 70, "width": 70}}),
        ("Levit", {"size": {"shortest_edge": 64}, "crop_size": 64}),
        ("PoolFormer", {"size": {"shortest_edge": 64}, "crop_size": 64}),
        ("MobileViT", {"size": {"shortest_edge": 72}, "crop_size": 64}),
        ("ViT", {"size": {"height": 40, "width": 40}, "resample": 1}),  # Lanczos, which torch lacks
    ],
)
def test_pixels_are_prepared_as_the_models_own_processor_does(transformers, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    steps, pixels = (
        saved_image_model(transformers, tiny_vit(transformers), processor).steps,
        torch.tensor(PHOTO[None]) / 255,
    )
    expected = processor(PHOTO, return_tensors="pt")["pixel_values"]
    assert distance(steps(pixels), expected) < 0.01
    # Noise is not clipped: the steps are affine beyond [0, 1].
    assert distance(steps(2 * pixels - 0.5), 2 * expected - steps(torch.full_like(pixels, 0.5))) < 0.02
    if name != "ViT":  # nor is it rounded
        assert (
            distance(
                steps(pixels * 0 + 0.501) - steps(pixels * 0 + 0.5), (steps(pixels * 0 + 1) - steps(pixels * 0)) / 1000
            )
            < 0.01
        )


def segformer(transformers):
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "sr_ratios": [1] * 4}
    return transformers.SegformerForImageClassification(transformers.SegformerConfig(**sizes))


def poolformer(transformers):
    return transformers.PoolFormerForImageClassification(
        transformers.PoolFormerConfig(depths=[1] * 4, hidden_sizes=[8] * 4)
    )


def ijepa(transformers):
    return transformers.IJepaForImageClassification(transformers.IJepaConfig(image_size=32, patch_size=8, **SMALL))


@pytest.mark.parametrize(
    ("make", "with_head"), [(segformer, True), (segformer, False), (poolformer, True), (ijepa, True), (ijepa, False)]
)
def test_features_are_what_the_models_own_head_reads(transformers, make, with_head):
    torch.manual_seed(0)
    model, processor, read = make(transformers).eval(), transformers.ViTImageProcessorPil(size=32), []
    encoder = saved_image_model(transformers, model if with_head else model.base_model, processor)
    model.classifier.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    model(**processor(PHOTO, return_tensors="pt"))
    assert distance(ni.FrozenFeatures(encoder).features(PHOTO[None]), read[0]) < 0.02


def test_a_masked_autoencoder_masks_nothing(transformers):
    config = transformers.ViTMAEConfig(image_size=32, patch_size=8, **SMALL)
    model, processor = transformers.ViTMAEModel(config).eval(), transformers.ViTImageProcessorPil(size=32)
    encoder = saved_image_model(transformers, model, processor)
    config.mask_ratio = 0.0
    expected = model(**processor(PHOTO, return_tensors="pt")).last_hidden_state[:, 0]
    assert distance(ni.FrozenFeatures(encoder).features(PHOTO[None]), expected) < 0.01


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]


def saved_text_model(transformers, kind="Bert", has_tokenizer=True):
    config = getattr(transformers, f"{kind}Config")(vocab_size=8, max_position_embeddings=12, pad_token_id=0, **SMALL)
    model = getattr(transformers, f"{kind}Model")(config).eval()
    model.save_pretrained("model")
    if has_tokenizer:
        transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained("model")
    return model


def test_a_text_model_without_a_tokenizer_is_refused(transformers):
    saved_text_model(transformers, has_tokenizer=False)
    with pytest.raises(ValueError, match="has no tokenizer"):
        ni.FrozenFeatures.pretrained("model")


@pytest.mark.parametrize(("kind", "words"), [("Bert", 10), ("Roberta", 9)])
def test_a_text_is_cut_at_the_models_positions(transformers, kind, words):
    model = saved_text_model(transformers, kind)
    expected = model(torch.tensor([[2, *[5] * words, 3]])).last_hidden_state.mean(1)
    assert distance(ni.FrozenFeatures.pretrained("model").features(["good " * 99]), expected) < 1e-5


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_the_declared_pooling_length_and_layers_are_honoured(transformers, settings, pool):
    model, dense = saved_text_model(transformers), torch.nn.Linear(16, 5)
    kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
    files = {
        "modules.json": [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds],
        "sentence_bert_config.json": {"max_seq_length": 5},
        "Pooling/config.json": settings,
        "Dense/config.json": {"in_features": 16, "out_features": 5, "activation_function": "torch.nn.Tanh"},
    }
    for name, contents in files.items():
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(json.dumps(contents))
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), "model/Dense/model.safetensors")
    found = ni.FrozenFeatures.pretrained("model").features(["bad", "good film bad film film"])
    for features, tokens in zip(found, [[2, 6, 3], [2, 5, 7, 6, 3]], strict=True):
        expected = dense(pool(model(torch.tensor([tokens])).last_hidden_state[0])).tanh()
        assert distance(features, expected / expected.norm()) < 1e-5
