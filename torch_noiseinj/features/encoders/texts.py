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
_NO_LIMIT = 10**6  # tokens; a tokenizer without a limit states a huge one
_PADDING_STATE = -1e4  # replaces the states of padding, so that the maximum never takes them; float16 can hold it


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    """Average ``states`` (n, tokens, width) over the tokens, with the whole-number ``weights`` (n, tokens, 1)."""
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


# Each pooling makes one vector for each text, from the states (n, tokens, width) and the mask (n, tokens, 1) of texts
# that are padded on the right. They are listed in the order in which sentence-transformers concatenates them.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, _PADDING_STATE).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _weighted_mean(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}


class _Normalize(nn.Module):
    """Scales each row of features to length 1."""

    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features, dim=1)


class TextEncoder(nn.Module):
    """A pretrained text model as a module from a list of strings to features.

    It reads at most ``length`` tokens of each text, pools the last layer in each of the ways that ``poolings`` names,
    and passes the concatenated results through ``head``.
    """

    reads = "texts"

    def __init__(
        self, model: Any, tokenizer: Any, length: int, poolings: list[str], head: nn.Sequential, lower_case: bool
    ) -> None:
        super().__init__()
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.tokenizer = tokenizer
        self.length, self.poolings, self.head, self.lower_case = length, poolings, head, lower_case
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"

    def forward(self, texts: list[str]) -> Tensor:
        """Return the features (n, k) of a list of n texts."""
        if not isinstance(texts, list):
            raise ValueError(
                "this pretrained model reads text, not numbers. For a table, set data.text to the name of the column "
                "that holds the text"
            )
        texts = [text.lower() for text in texts] if self.lower_case else texts
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.length, return_tensors="pt")
        ids, mask = (tokens[key].to(self.model.device) for key in ("input_ids", "attention_mask"))
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = [_POOLINGS[name](states, mask[..., None]) for name in self.poolings]
        return self.head(torch.cat(pooled, 1))


class _ModelFiles:
    """Finds the files of a model, in its folder or on the hub."""

    def __init__(self, transformers: Any, location: str) -> None:
        self._transformers, self._location = transformers, location

    def path(self, name: str) -> Path | None:
        """Return the local path of the model's file ``name``, downloading it if need be, or ``None`` if it has none."""
        try:
            path = self._transformers.utils.cached_file(self._location, name)
        except OSError:
            return None
        return path and Path(path)

    def json(self, name: str) -> Any:
        """Return the contents of the model's JSON file ``name``, or an empty dict if it has no such file."""
        path = self.path(name)
        return {} if path is None else json.loads(path.read_bytes())


def _declared_poolings(settings: dict[str, Any]) -> list[str]:
    """Return the names of the poolings that the ``settings`` of a sentence-transformers Pooling module ask for.

    Newer versions of that library name them in ``pooling_mode``, and older ones have a flag for each.
    """
    names = settings.get("pooling_mode")
    if isinstance(names, str):
        names = [names]
    elif not names:
        flags = {name: [f"pooling_mode_{name}{end}" for end in ("", "_token", "_tokens")] for name in _POOLINGS}
        names = [name for name, spellings in flags.items() if any(map(settings.get, spellings))]
    if not names or set(names) - _POOLINGS.keys():
        raise ValueError(
            f"The model declares a pooling that is not supported: {settings}. Supported are {', '.join(_POOLINGS)}"
        )
    return names


def _dense_layers(files: _ModelFiles, folder: str) -> list[nn.Module]:
    """Load the sentence-transformers Dense module in ``folder``, and return its linear layer and its activation."""
    settings = files.json(f"{folder}/config.json")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    if path := files.path(f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := files.path(f"{folder}/pytorch_model.bin"):
        weights = torch.load(path, "cpu", weights_only=True)
    else:
        raise ValueError(
            f"The weights of the model's layer in the folder {folder} are missing. Download the whole model again"
        )
    linear.load_state_dict({name.removeprefix("linear."): values for name, values in weights.items()})
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if not hasattr(nn, activation):
        raise ValueError(f"The model's layer {folder} uses the activation {activation}, which is not in torch.nn")
    return [linear, getattr(nn, activation)()]


def _declared_modules(files: _ModelFiles) -> tuple[list[str], nn.Sequential]:
    """Return the poolings, and the layers after them, that a sentence-transformers model lists in modules.json.

    A model without that file gets the mean over its tokens, and no further layers.
    """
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
            raise ValueError(
                f"The model's modules.json declares the module {kind}, which is not supported. Supported are "
                "Transformer, Pooling, Dense and Normalize"
            )
    return poolings, head


def _most_tokens(model: Any, tokenizer: Any, declared: int | None) -> int:
    """Return how many tokens of a text the model reads.

    That is the ``declared`` limit, or else the tokenizer's, but no more than the model has position embeddings for.
    """
    positions = getattr(model.config, "max_position_embeddings", None)
    embedding = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(embedding, "padding_idx", None)
    if positions and padding_index is not None:  # RoBERTa's positions start after that index
        positions -= padding_index + 1
    limits = declared or tokenizer.model_max_length, positions
    return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=_DEFAULT_LENGTH)


def text_encoder(transformers: Any, model: Any, location: str) -> TextEncoder:
    """Wrap a loaded text model as a ``TextEncoder``, with the tokenizer, pooling and layers stored at ``location``."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    ordinary_tokens = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    if len(ordinary_tokens) < 2:  # where the tokenizer's files are missing, transformers makes up an empty one
        raise ValueError(
            "The model has no tokenizer, so every word would be unknown. Save its tokenizer into the same folder"
        )
    files = _ModelFiles(transformers, location)
    settings = files.json("sentence_bert_config.json")
    poolings, head = _declared_modules(files)
    length = _most_tokens(model, tokenizer, settings.get("max_seq_length"))
    return TextEncoder(model, tokenizer, length, poolings, head.to(model.dtype), bool(settings.get("do_lower_case")))
