"""TFRecord files give the model what the same arrays would."""

import numpy as np
import pytest
import tensorflow as tf

from kerf.core.data import ModelPorts, Port
from kerf.core.errors import KerfError
from kerf.data_sources.loading import load_data
from kerf.data_sources.options import DataOptions
from kerf.data_sources.targets import targets_of
from kerf.utils.console import Console

IMAGE = ModelPorts((Port("image", (4, 4, 1), "float32"),), (Port("digit", (3,), "float32"),))
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 4, 4, 1), np.uint8)


def write(path, rows, kind=""):
    with tf.io.TFRecordWriter(str(path), kind) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                values = [value] if isinstance(value, bytes) else np.ravel(value).tolist()
                field = {"S": "bytes", "f": "float"}.get(np.asarray(value).dtype.kind, "int64")
                getattr(example.features.feature[name], f"{field}_list").value.extend(values)
            writer.write(example.SerializeToString())
    return path


def read(path, ports=IMAGE, **options):
    return load_data(path, DataOptions(**options), Console(quiet=True), ports)


@pytest.mark.parametrize(
    "form", [lambda x: tf.io.encode_png(x).numpy(), np.ndarray.tobytes, np.float32, np.int64]
)
def test_shards_by_split_in_any_usual_form_of_image(tmp_path, form):
    rows = [{"image/encoded": form(x), "label": i % 3, "id": i} for i, x in enumerate(PIXELS)]
    write(tmp_path / "train-00000-of-00002", rows[:15])
    write(tmp_path / "train-00001-of-00002.tfrecord.gz", rows[15:30], "GZIP")
    write(tmp_path / "digits_test.tfrecords", rows[30:])
    data = read(tmp_path, label_column=("label",))
    batch = data.test.take(slice(None))
    np.testing.assert_array_equal(batch.inputs[0], PIXELS[30:])
    np.testing.assert_array_equal(batch.labels[0], np.arange(30, 40) % 3)
    assert len(data.train) + len(data.validation) == 30
    assert sum(map(len, vars(read(tmp_path / "train-*")).values())) == 30


def test_named_inputs_text_labels_and_ragged_targets(tmp_path):
    ports = ModelPorts((Port("age", (1,), "float32"), Port("job", (), "string")), IMAGE.outputs)
    rows = [
        {"job": b"cook", "age": i, "kind": b"yes" if i % 2 else b"no", "boxes": np.ones(i % 3 * 4)}
        for i in range(30)
    ]
    path = write(tmp_path / "people.tfrecord", rows)
    train = read(path, ports, label_column=("kind",)).train
    batch = train.take(slice(None))
    np.testing.assert_array_equal(batch.labels[0], batch.inputs[0].ravel() % 2)
    train = read(path, ports, label_column=("boxes", "kind"), keeps_targets=True).train
    ages, targets = train.take(slice(None)).inputs[0].ravel(), targets_of(train, slice(None))
    assert [len(each) for each in targets["boxes"]] == (ages % 3 * 4).tolist()


def test_a_table_that_is_named_like_a_shard_is_still_a_table(tmp_path):
    path = tmp_path / "people.records-00000-of-00001.csv"
    path.write_text("age\n" + "".join(f"{age}\n" for age in range(30)))
    ports = ModelPorts((Port("age", (1,), "float32"),), IMAGE.outputs)
    assert sum(map(len, vars(read(path, ports)).values())) == 30


def test_bad_records_are_refused_by_their_cause(tmp_path):
    rows = [{"image": np.float32(x), "label": 1} for x in PIXELS]
    path = write(tmp_path / "a.tfrecord", [*rows, {"label": 0}])
    with pytest.raises(KerfError, match=r"record 41 .*'image' is missing"):
        read(path)
    with pytest.raises(KerfError, match="Did you mean label"):
        read(path, label_column=("lable",))
    with pytest.raises(KerfError, match="needs a feature of that name"):
        read(write(path, [{"a": x["image"], "b": x["image"]} for x in rows]))
    path.write_bytes(write(path, rows).read_bytes()[:-9])
    with pytest.raises(KerfError, match="cut off"):
        read(path)
    with pytest.raises(KerfError, match="no records"):
        read(write(path, []))
