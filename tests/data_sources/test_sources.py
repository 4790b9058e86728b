import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import kerf
from kerf.data_sources.loading import load_data
from kerf.data_sources.options import DataOptions
from kerf.utils.console import Console
from tests.data_sources.reading import rows, taking, warnings_of
from tests.helpers import chain, job_for, noise

X = np.round(noise(40, 2), 2).astype(float)
Y = np.arange(40) % 2
NAMES = np.array(["cat", "dog"])
CLEAN = "a,b,kind\n" + "".join(f"{a},{b},{NAMES[y]}\n" for (a, b), y in zip(X, Y, strict=True))


EXPECTED = sorted(np.column_stack([X, Y]).astype(np.float32).tolist())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", " | ").replace("kind", "Kind ").encode(),
        ("Measurements 2024,,\n\n" + CLEAN.replace("dog\n", "dog\n,,\n\n")).encode(),
        "\n".join(",".join(f'"{c}"' for c in line.split(",")) for line in CLEAN.split()).encode(),
    ],
    ids=["clean", "bom", "tabs", "commas", "pipes", "title", "quoted"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "t.CSV").write_bytes(content)
    assert rows(tmp_path / "t.CSV", label_column="kind") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,NaN,cat\n", "line 42, column 'b': the value is missing"),
        (CLEAN + "1,2,\n", "line 42, column 'kind': the label is missing"),
        (CLEAN + "1,2,cat,4\n", "line 42 has 4 cells"),
        (CLEAN + "1,2,Cat\n", "classes 'Cat' and 'cat'"),
        (CLEAN.replace("kind", "kinds"), "Did you mean kinds"),
        ("a;kind\n" + "1,250;cat\n" * 20, "line 2, column 'a': 1,250 may have a decimal mark"),
        ("", "no table"),
    ],
    ids=range(7),
)
def test_a_fault_in_a_table_is_named_by_its_place(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(kerf.KerfError, match=message):
        rows(tmp_path / "t.csv", label_column="kind")


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[7 * index : 7 * index + 7], NAMES[Y[7 * index : 7 * index + 7]]


def test_streams_and_text_labels_give_the_samples_that_arrays_do():
    single, wanted = tf.data.Dataset.from_tensor_slices((X, Y)), taking((2,))
    assert rows((X, NAMES[Y])) == rows(Batches()) == EXPECTED
    assert rows(single, wanted) == rows(single.batch(6), wanted) == EXPECTED
    assert rows({"train": single.take(30), "test": (X[30:], Y[30:])}, wanted) == EXPECTED
    assert rows((X, NAMES[1 - Y]), class_names="dog,cat") == EXPECTED
    with pytest.raises(kerf.KerfError, match="no end"):
        rows(single.repeat())


def test_a_stream_that_shuffles_gives_the_same_splits_each_time():
    stream = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(40).batch(8)
    first, second = (load_data(stream, DataOptions(), Console(quiet=True)).test for _ in range(2))
    np.testing.assert_array_equal(first.take(slice(None)).inputs, second.take(slice(None)).inputs)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_array_too_large_to_hold_is_read_row_by_row(tmp_path, save):
    x = noise(600, 1000)
    save(tmp_path / "d.npz", X_train=x)
    train = load_data(tmp_path / "d.npz", DataOptions(), Console(quiet=True)).train
    np.testing.assert_array_equal(
        train.take([5, 6, 300, 2]).inputs[0], x[train.rows[[5, 6, 300, 2]]]
    )


@pytest.fixture
def pictures(tmp_path):
    for shade in range(24):
        mode, suffix = [("RGB", "png"), ("L", "JPG"), ("RGBA", "PNG")][shade % 3]
        folder = tmp_path / NAMES[shade % 2]
        folder.mkdir(exist_ok=True)
        Image.new("L", (9 + shade, 8), 8 * shade).convert(mode).save(folder / f"{shade}.{suffix}")
    for stray in ("notes.txt", "cat/.DS_Store", "cat/._0.png", "dog/Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    return tmp_path


def test_a_folder_of_mixed_images_fits_the_model(pictures):
    wanted = [[8.0 * shade] * 48 + [shade % 2] for shade in range(24)]
    assert rows(pictures, taking((4, 4, 3))) == wanted


def test_an_unreadable_image_is_named(pictures):
    (pictures / "dog/broken.jpg").write_bytes(b"\xff\xd8 no more")
    with pytest.raises(kerf.KerfError, match=r"broken\.jpg"):
        rows(pictures, taking((4, 4, 3)))


def test_wrong_preprocessing_is_noticed(convnet, digits):
    assert warnings_of(convnet, digits) == []
    (warning,) = warnings_of(convnet, digits, input_scale=0.001)
    assert "near chance" in warning
    assert warnings_of(convnet, digits[0]) == []
    (warning,) = warnings_of(convnet, digits[0], input_scale=1e-6)
    assert "one answer for every sample" in warning


def test_classes_that_the_model_lacks_are_refused():
    with pytest.raises(kerf.KerfError, match="has 3 classes, and the labels name 2"):
        job_for(chain((2,), layers.Dense(3, "softmax")), (X, NAMES[Y]))
