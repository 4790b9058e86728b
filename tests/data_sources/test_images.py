import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import kerf
from kerf.utils.console import Console
from tests.data_sources.reading import loaded, rows, taking, x_and_y

GREY = taking((1, 1, 1))


def fill(root, *folders):
    """Six images in each folder, all of different shades."""
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for shade in range(6 * number, 6 * number + 6):
            Image.new("L", (1, 1), shade).save(root / folder / f"{shade}.png")


@pytest.mark.parametrize("above", ["dataset", "archive/dataset", "dataset/train"])
def test_folders_around_the_classes_are_passed_through(tmp_path, above):
    fill(tmp_path, f"{above}/ant", f"{above}/bee")
    assert rows(tmp_path, GREY) == [[shade, shade // 6] for shade in range(12)]


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("data/TrainImages", "data/Testing Data"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_are_known_by_their_usual_names(tmp_path, names):
    fill(tmp_path, *(f"{split}/{kind}" for split in names for kind in ("ant", "bee")))
    x, y = x_and_y(loaded(tmp_path, GREY).test)
    assert sorted(zip(x.ravel(), y, strict=True)) == [(n, n // 18) for n in range(12, 24)]


def test_a_class_may_have_train_in_its_name(tmp_path):
    fill(tmp_path, "bullet_train", "car", "test_tube")
    assert loaded(tmp_path, GREY).train.labels[""].classes == ("bullet_train", "car", "test_tube")


def test_a_layout_that_is_not_understood_is_named(tmp_path):
    fill(tmp_path / "a", "test/ant", "test/bee", "val/ant", "val/bee")
    with pytest.raises(kerf.KerfError, match=r"look like splits \(test, val\)"):
        loaded(tmp_path / "a", GREY)
    fill(tmp_path / "b", "fold1/ant", "fold1/bee", "fold2/ant", "fold2/bee")
    loaded(tmp_path / "b", GREY, console := Console(quiet=True))
    assert "each holds the folders ant, bee" in console.warnings[0]


@pytest.mark.parametrize(
    ("suffix", "dtype", "channels", "step"),
    [("png", "u2", 1, 3), ("png", "u2", 3, 999), ("tif", "u2", 1, 999), ("tif", "f4", 1, 0.125)],
)
def test_images_of_more_than_8_bits_keep_their_values(tmp_path, suffix, dtype, channels, step):
    values = (np.arange(10 * channels).reshape(10, 1, 1, channels) * step).astype(dtype)
    for number, pixels in enumerate(values):
        if suffix == "png":
            (tmp_path / f"{number}.png").write_bytes(tf.io.encode_png(pixels).numpy())
        else:
            Image.fromarray(pixels[..., 0]).save(tmp_path / f"{number}.tif")
    assert rows(tmp_path, taking((1, 1, channels))) == values.reshape(10, -1).tolist()


def test_a_16_bit_image_among_8_bit_ones_gets_their_range(tmp_path):
    fill(tmp_path, "ant", "bee")
    Image.fromarray(np.full((1, 1), 200 * 256, np.uint16)).save(tmp_path / "bee/deep.png")
    assert rows(tmp_path, GREY)[-1] == [200, 1]


def test_skipped_files_are_counted(tmp_path):
    for name in ("a.avif", "b.AVIF", "c.heic", ".DS_Store"):
        (tmp_path / name).touch()
    with pytest.raises(kerf.KerfError, match=r"no images.*2 \.avif"):
        loaded(tmp_path, GREY)
    fill(tmp_path, "ant", "bee")
    loaded(tmp_path, GREY, console := Console(quiet=True))
    assert f"skipped 3 file(s) in {tmp_path.name}/: 2 .avif, 1 .heic." in console.warnings[0]
