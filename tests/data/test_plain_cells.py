import io

import numpy as np
import pandas as pd
import pytest

from torch_noiseinj.data.readers import delimited


@pytest.mark.parametrize("seed", range(30))
def test_arrow_reads_a_plain_file_as_pandas_does(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    columns, delimiter, skipped = int(rng.integers(1, 4)), str(rng.choice([",", ";", "\t"])), int(rng.integers(3))
    rows = [delimiter.join(rng.choice(["", " 1.50", "NA", "é ", "null", "007", "#a"], columns)) for _ in range(6)]
    lines = [*rng.choice(["", "a title"], skipped), delimiter.join("abc"[:columns]), *rng.permutation([*rows, ""])]
    arguments = delimiter, skipped, columns
    text = "\n".join(lines) + "\n" * (seed % 3)
    assert delimited._read_plain_cells(io.StringIO(text), *arguments) is not None
    found = delimited._read_all_cells(io.StringIO(text), *arguments)
    monkeypatch.setattr(delimited, "_read_plain_cells", lambda *_: None)
    expected = delimited._read_all_cells(io.StringIO(text), *arguments)
    pd.testing.assert_series_equal(found[0], expected[0])
    assert found[1].tolist() == expected[1].tolist()


@pytest.mark.parametrize("text", ["a,b\n1\n", "a,b\n1,2,3\n", 'a,b\n"1",2\n'])
def test_short_rows_long_rows_and_quotes_are_left_to_pandas(text):
    assert delimited._read_plain_cells(io.StringIO(text), ",", 0, 2) is None
