"""Free text as a bag of words: 1 for each word that it holds."""

import functools
import re
import unicodedata
from typing import Any

import pandas as pd
import scipy.sparse

MIN_TEXTS_PER_WORD = 2  # a word that occurs in fewer texts is left out of the vocabulary
MAX_WORDS = 100_000  # in the vocabulary of one column
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    """Return the pattern of a word. It adds the combining marks, which are vowels in Hindi and other scripts."""
    marks = "".join(
        character for character in map(chr, range(0x10000)) if unicodedata.category(character) in ("Mn", "Mc")
    )
    return re.compile(rf"\w[\w{marks}]*")


def _words_in(text: str) -> list[str]:
    """Return the words of a text in lower case.

    Chinese and Japanese are written without spaces, so each of their ideographs counts as a word too.
    """
    text = unicodedata.normalize("NFC", text).lower()
    return _word_pattern().findall(text) + _IDEOGRAPH.findall(text)


def _vectoriser(**settings: Any) -> Any:
    """Return scikit-learn's vectoriser, set to record only whether a text holds each word."""
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    return CountVectorizer(binary=True, analyzer=_words_in, **settings)


def bag_of_words_overrides(classes: list[str] | None) -> str:
    """Return the command-line overrides that suit bags of words, for messages that suggest them."""
    loss = "loss=logistic " if classes is not None and len(classes) == 2 else ""
    return f"features=identity {loss}copies=inf 'methods=[none,input_dropout]'"


def learn_words(texts: pd.Series) -> list[str]:
    """Return the vocabulary of these texts: the most common words among those that occur in several of them."""
    try:
        vectoriser = _vectoriser(min_df=MIN_TEXTS_PER_WORD, max_features=MAX_WORDS).fit(texts)
    except ValueError:  # no word is left
        return []
    return vectoriser.get_feature_names_out().tolist()


def bags_of_words(texts: pd.Series, words: list[str]) -> Any:
    """Return a sparse matrix with a 1 wherever a text (row) holds one of the ``words`` (column)."""
    return _vectoriser(vocabulary=words).transform(texts) if words else scipy.sparse.csr_array((len(texts), 0))
