import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerf.core.column import Column
from kerf.core.data import Port, Samples
from kerf.core.errors import KerfError
from kerf.data_sources.images import cropped
from kerf.data_sources.plain_text import read_text
from kerf.data_sources.sequences import unpadded


def read(path, is_prose, encoding=None):
    column = read_text(path, encoding, is_prose)
    return [text.decode() for text in column.read(np.arange(column.count))]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=40), st.integers(1, 9))
def test_batches_have_every_sample_once_and_no_padding(lengths, size):
    mask = np.arange(12) < np.array(lengths)[:, None]
    rows = np.arange(len(mask))
    columns = {"token_ids": Column.of(mask * (rows[:, None] + 1)), "padding_mask": Column.of(mask)}
    ports = [Port(name, (None,), "int32") for name in columns]
    batches = list(unpadded(Samples(columns, {}, rows), ports, []).batches(size))
    assert all(batch.inputs[1].all() and len(batch.inputs[1]) <= size for batch in batches)
    seen = sorted((row[0] - 1, len(row)) for batch in batches for row in batch.inputs[0])
    assert seen == list(enumerate(lengths))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_gives_its_lines_or_passages_that_lose_nothing(tmp_path, newline):
    lines = ["thé, noir", "", "word " * 500, "x" * 2500]
    (path := tmp_path / "text.txt").write_text(newline.join(lines), "utf-8-sig", newline="")
    assert read(path, False) == [line.strip() for line in lines if line]
    passages = read(path, True)
    assert "".join(passages).split() == "\n".join(lines).split() and max(map(len, passages)) == 1000
    assert passages[1].startswith(" word")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n\n", "no text"), (b"th\xe9", "--encoding"), (b"a\0b\0", "utf-16")],
)
def test_a_file_that_is_no_text_is_refused(tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(KerfError, match=message):
        read(tmp_path / "text.txt", False)


def test_a_photo_is_cropped_to_the_middle():
    pixels = np.arange(4 * 10).reshape(4, 10, 1)
    np.testing.assert_array_equal(cropped(pixels, (2, 2, 1)), pixels[:, 3:7])
