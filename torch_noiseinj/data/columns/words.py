"""Free text as a bag of words: 1 for each word that it holds."""

import functools
import re
import unicodedata
from typing import Any

import pandas as pd
import scipy.sparse

LEAST_TEXTS = 2  # that hold a word
MOST_WORDS = 100_000  # of a column
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")


@functools.cache
def _word() -> re.Pattern[str]:
    """Python's \\w lacks the marks, which in Hindi and other scripts are vowels."""
    marks = "".join(each for each in map(chr, range(0x10000)) if unicodedata.category(each) in ("Mn", "Mc"))
    return re.compile(rf"\w[\w{marks}]*")


def _words_in(text: str) -> list[str]:
    """Chinese and Japanese are written without spaces, so each of their ideographs counts as a word too."""
    text = unicodedata.normalize("NFC", text).lower()
    return _word().findall(text) + _IDEOGRAPH.findall(text)


def _vectoriser(**settings: Any) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    return CountVectorizer(binary=True, analyzer=_words_in, **settings)


def word_keys(classes: list[str] | None) -> str:
    """Those that suit bags of words."""
    loss = "loss=logistic " if classes is not None and len(classes) == 2 else ""
    return f"features=identity {loss}copies=inf 'methods=[none,input_dropout]'"


def learn_words(texts: pd.Series) -> list[str]:
    try:
        vectoriser = _vectoriser(min_df=LEAST_TEXTS, max_features=MOST_WORDS).fit(texts)
    except ValueError:  # no word is left
        return []
    return vectoriser.get_feature_names_out().tolist()


def bags(texts: pd.Series, words: list[str]) -> Any:
    """A sparse matrix. Other words count for nothing."""
    return _vectoriser(vocabulary=words).transform(texts) if words else scipy.sparse.csr_array((len(texts), 0))
