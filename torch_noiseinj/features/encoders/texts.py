"""A pretrained text model as a function from strings to features."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

_DEFAULT_LENGTH = 512  # tokens, for a model that declares no limit
_NO_LIMIT = 10**6  # a tokenizer without a limit states a huge one


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


# From the states (n, tokens, width) and the mask (n, tokens, 1) of texts that are padded on the right. The order is the
# one in which sentence-transformers joins several.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _weighted_mean(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}


class _Normalize(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features, dim=1)


class TextEncoder(nn.Module):
    """It pools the last layer over at most ``length`` tokens, and passes that through the ``head``."""

    reads = "texts"

    def __init__(
        self, model: Any, tokenizer: Any, length: int, poolings: list[str], head: nn.Sequential, lower_case: bool
    ) -> None:
        super().__init__()
        self.model, self.tokenizer = model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer
        self.length, self.poolings, self.head, self.lower_case = length, poolings, head, lower_case
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"

    def forward(self, texts: list[str]) -> Tensor:
        if not isinstance(texts, list):
            raise ValueError("this pretrained model reads text, not numbers; for a table, set data.text to its column")
        texts = [text.lower() for text in texts] if self.lower_case else texts
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.length, return_tensors="pt")
        ids, mask = (tokens[key].to(self.model.device) for key in ("input_ids", "attention_mask"))
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head(torch.cat([_POOLINGS[name](states, mask[..., None]) for name in self.poolings], 1))


class _Files:
    """The files of a model, in its folder or on the hub."""

    def __init__(self, transformers: Any, location: str) -> None:
        self._transformers, self._location = transformers, location

    def path(self, name: str) -> Path | None:
        try:
            path = self._transformers.utils.cached_file(self._location, name)
        except OSError:
            return None
        return path and Path(path)

    def json(self, name: str) -> Any:
        path = self.path(name)
        return {} if path is None else json.loads(path.read_bytes())


def _declared_poolings(settings: dict[str, Any]) -> list[str]:
    """Older versions of sentence-transformers have a flag for each pooling, and newer ones name it."""
    named = settings.get("pooling_mode")
    flags = {name: [f"pooling_mode_{name}{end}" for end in ("", "_token", "_tokens")] for name in _POOLINGS}
    names = (
        [named] if isinstance(named, str) else named or [n for n, keys in flags.items() if any(map(settings.get, keys))]
    )
    if not names or set(names) - _POOLINGS.keys():
        raise ValueError(f"It declares a pooling that is not supported: {settings}")
    return names


def _dense_layers(files: _Files, folder: str) -> list[nn.Module]:
    settings = files.json(f"{folder}/config.json")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    if path := files.path(f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := files.path(f"{folder}/pytorch_model.bin"):
        weights = torch.load(path, "cpu", weights_only=True)
    else:
        raise ValueError(f"It has no weights for its layer {folder}")
    linear.load_state_dict({name.removeprefix("linear."): values for name, values in weights.items()})
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if not hasattr(nn, activation):
        raise ValueError(f"Its layer {folder} has the activation {activation}, which is not in torch.nn")
    return [linear, getattr(nn, activation)()]


def _declared_modules(files: _Files) -> tuple[list[str], nn.Sequential]:
    """The poolings and the further layers that a model of sentence-transformers declares. Others take the mean."""
    poolings, head = ["mean"], nn.Sequential()
    for module in files.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            poolings = _declared_poolings(files.json(f"{module['path']}/config.json"))
        elif kind == "Dense":
            head.extend(_dense_layers(files, module["path"]))
        elif kind == "Normalize":
            head.append(_Normalize())
        elif kind != "Transformer":
            raise ValueError(f"It declares the module {kind}, which is not supported")
    return poolings, head


def _length(model: Any, tokenizer: Any, declared: int | None) -> int:
    """The most tokens: what the model or its tokenizer declares, and no more than it has positions for."""
    positions = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if positions and getattr(table, "padding_idx", None) is not None:  # RoBERTa counts them from after that index
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    limits = [each for each in (declared or tokenizer.model_max_length, positions) if each and 0 < each < _NO_LIMIT]
    return min(limits, default=_DEFAULT_LENGTH)


def text_encoder(transformers: Any, model: Any, location: str) -> TextEncoder:
    tokenizer, files = (
        transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False),
        _Files(transformers, location),
    )
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:  # transformers makes up such a one
        raise ValueError("It has no tokenizer, so every word would be unknown. Save its tokenizer into the same folder")
    settings, (poolings, head) = files.json("sentence_bert_config.json"), _declared_modules(files)
    length = _length(model, tokenizer, settings.get("max_seq_length"))
    return TextEncoder(model, tokenizer, length, poolings, head.to(model.dtype), bool(settings.get("do_lower_case")))
