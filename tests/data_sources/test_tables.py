import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import kerf
from kerf.core.data import ModelPorts, Port
from kerf.data_sources.binding import bind
from kerf.data_sources.options import DataOptions
from kerf.data_sources.splits import fingerprints
from kerf.utils.console import Console
from tests.data_sources.reading import loaded, rows, taking

PEOPLE = pd.DataFrame(
    {
        "note": [f"row {n}, of 20;\t3 |" for n in range(20)],
        "Age": np.arange(20) + 30,
        "zip": [f"0{n}" for n in range(20)],
        "rich": ["no", "yes"] * 10,
    }
)


def ports(*inputs, outputs=()):
    made = (Port(name, shape, dtype, name) for name, shape, dtype in inputs)
    return ModelPorts(tuple(made), tuple(Port(name, (1,), "float32", name) for name in outputs))


NAMED = ports(("zip", (1,), "string"), ("age", (), "float32"), ("note", (1,), "string"))


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return tmp_path / "t.csv"


def records(source, ports, **options):
    data = bind(loaded(source, ports, **options), ports.inputs, ports.outputs, DataOptions())
    batches = (split.take(slice(None)) for split in vars(data).values())
    return sorted(
        row for b in batches for row in zip(*(v.ravel() for v in b.inputs + b.labels), strict=True)
    )


@pytest.mark.parametrize("separator", [None, ",", ";", "\t"])
def test_columns_feed_the_inputs_of_their_names(tmp_path, separator):
    source = PEOPLE
    if separator:
        source = written(tmp_path, "A title\n\n" + PEOPLE.to_csv(sep=separator, index=False))
    wanted = [(f"0{n}".encode(), 30 + n, PEOPLE.note[n].encode(), n % 2) for n in range(20)]
    model = NAMED._replace(outputs=(Port("out", (1,), "float32"),))
    assert records(source, model, label_column="rich") == sorted(wanted)


def test_a_table_of_nothing_but_text_is_read(tmp_path):
    path = written(tmp_path, PEOPLE[["note", "rich"]].to_csv(index=False))
    model = ports(("text", (), "string"), outputs=["out"])
    wanted = sorted((PEOPLE.note[n].encode(), n % 2) for n in range(20))
    assert records(path, model, label_column="-1") == wanted


def test_one_input_takes_the_columns_that_no_name_claims():
    frame = PEOPLE[["Age", "zip"]].assign(height=2.0)
    model = ports(("numbers", (2,), "float32"), ("zip", (1,), "string"))
    test = loaded(frame, model).test
    np.testing.assert_array_equal(test.inputs["numbers"].read(np.array([3])), [[33, 2]])


def test_label_columns_go_to_the_outputs_of_their_names():
    frame = pd.DataFrame({"x": np.arange(20), "b": 2, "a": 1})
    model = ports(("x", (1,), "float32"), outputs=["a", "b"])
    assert records(frame, model, label_column="b,a")[0] == (0, 1, 2)
    assert records((frame[["x"]], frame[["b", "a"]]), model)[0] == (0, 1, 2)


def test_a_folder_of_tables_gives_the_splits(tmp_path):
    PEOPLE[:15].to_csv(tmp_path / "people_train.csv", index=False)
    PEOPLE[15:].to_csv(tmp_path / "people_test.csv", index=False)
    test = loaded(tmp_path, NAMED, label_column="rich").test
    assert test.inputs["age"].read(test.rows).ravel().tolist() == [45, 46, 47, 48, 49]


def test_text_is_told_apart_by_its_content_and_not_by_its_address(tmp_path):
    path = written(tmp_path, PEOPLE.to_csv(index=False))
    model = ports(("note", (1,), "string"))
    first, second = (fingerprints(loaded(source, model).train) for source in (PEOPLE, path))
    assert first.tolist() == second.tolist()
    assert len(set(first)) == len(first)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PEOPLE.rename(columns={"zip": "zap"}), "none for 'zip'.*Did you mean zap"),
        (PEOPLE.assign(zip=7), "'zip' takes string, and the data has numbers"),
        (PEOPLE.assign(Age="old"), "column 'Age' holds text"),
        (PEOPLE.assign(Age=pd.Timestamp("2020-01-01")), "column 'Age' holds times"),
        (PEOPLE.assign(zip=PEOPLE.zip.where(PEOPLE.Age != 33)), "'zip' holds NaN .* in row 3"),
    ],
    ids=range(5),
)
def test_a_column_that_does_not_fit_is_named(frame, message):
    with pytest.raises(kerf.KerfError, match=message):
        records(frame, NAMED)


def test_windows_1252_is_refused_until_the_flag_names_it(tmp_path):
    text = "x,drink\n" + "".join(f"{n},{['thè', 'thé'][n % 2]}\n" for n in range(20))
    path = written(tmp_path, text, "cp1252")
    with pytest.raises(kerf.KerfError, match=r"line 2, column 'drink' is not UTF-8.*--encoding"):
        rows(path, label_column="drink")
    with pytest.raises(kerf.KerfError, match="--encoding is a text encoding"):
        rows(path, encoding="window-1252")
    assert rows(path, label_column="drink", encoding="cp1252") == [[n, n % 2] for n in range(20)]
    labels = loaded(path, label_column="drink", encoding="cp1252").train.labels
    assert labels[""].classes == ("thè", "thé")


def test_another_encoding_does_no_harm_where_no_text_is_needed(tmp_path):
    text = "Relevé\ntempérature,année\n" + "".join(f"{n},{n % 2}\n" for n in range(20))
    path = written(tmp_path, text, "cp1252")
    assert rows(path, label_column="-1") == [[n, n % 2] for n in range(20)]
    with pytest.raises(kerf.KerfError, match=r"header of .* is not UTF-8 text.*--encoding"):
        rows(path, label_column="année")


@pytest.mark.parametrize("model", [None, taking((2,))])
def test_the_columns_of_other_splits_are_put_in_the_training_tables_order(tmp_path, model):
    frame = pd.DataFrame({"b": np.arange(20), "a": -1, "y": 1})
    frames = {"test": frame[15:][["y", "a", "b"]], "train": frame[:15]}
    for split, each in frames.items():
        each.to_csv(tmp_path / f"{split}.csv", index=False)
    for source in (frames, tmp_path):
        assert rows(source, model, label_column="y") == frame.to_numpy().tolist()


def test_a_row_that_equals_a_header_of_numbers_stays_and_a_repeated_header_goes(tmp_path):
    table = [[n, 1, 2] for n in range(20)]
    assert rows(written(tmp_path, pd.DataFrame(table).to_csv(index=False))) == table
    halves = (pd.DataFrame(half, columns=[*"abc"]) for half in (table[:9], table[9:]))
    assert rows(written(tmp_path, "".join(h.to_csv(index=False) for h in halves))) == table


@pytest.mark.parametrize(
    "text", ["\n", "a,b", "a,b\n\n,\n", "x,1\n", "0,1,2\n", "5", "a,b\n1,2\n", "a,b\n1\n", '"']
)
@pytest.mark.parametrize("model", [None, ports(("a", (1,), "string"))])
def test_a_nearly_empty_table_gets_a_clear_error(tmp_path, text, model):
    with pytest.raises(kerf.KerfError, match=r"no table|at least 8|missing|quote|none for"):
        rows(written(tmp_path, text), model)


@pytest.mark.parametrize("identifier", ["{}", "A-{}"])
def test_a_column_of_identifiers_is_named_as_the_one_too_many(tmp_path, identifier):
    text = "id,a,b,y\n" + "".join(f"{identifier.format(n)},1,{n},0\n" for n in range(20))
    with pytest.raises(kerf.KerfError, match=r"has 3 columns for it.*Remove id, if [^.]*\.$"):
        rows(written(tmp_path, text), taking((2,)), label_column="y")
    with pytest.raises(kerf.KerfError, match=r"Remove id.*give --label_column"):
        rows(tmp_path / "t.csv", taking((2,)))


@pytest.mark.parametrize("first", ["$1000", "1000"])
def test_an_amount_of_money_is_not_taken_for_a_class(tmp_path, first):
    text = f"x,price\n0,{first}\n" + "".join(f"{n},${n}00\n" for n in range(1, 20))
    with pytest.raises(kerf.KerfError, match=r"'\$100' has a currency sign.*plain numbers"):
        model = ports(("x", (1,), "float32"), outputs=["out"])
        records(written(tmp_path, text), model, label_column="price")


def test_unused_columns_are_listed():
    console = Console(quiet=True)
    loaded(PEOPLE, ports(("age", (1,), "float32")), console)
    assert console.warnings == ["These columns of the DataFrame are not used: note, zip, rich."]


def test_the_header_tells_two_whole_numbers_from_one_with_a_decimal_comma(tmp_path):
    body = "".join(f"{n},5\n" for n in range(20))
    assert rows(written(tmp_path, f"Title\na,b\n{body}")) == [[n, 5] for n in range(20)]
    assert rows(written(tmp_path, f"Title\na\n{body}")) == [[n + 0.5] for n in range(20)]


def test_a_dict_may_hold_more_columns_than_the_model_takes():
    model = ports(("Age", (1,), "float32"), outputs=["out"])
    columns = {name: values.to_numpy() for name, values in PEOPLE.items()}
    pair = columns, np.arange(20) % 2
    for source in (pair, tf.data.Dataset.from_tensor_slices(pair).batch(8)):
        console = Console(quiet=True)
        assert rows(source, model, console) == [[30 + n, n % 2] for n in range(20)]
        assert console.warnings == ["The model has no input for these parts of x: note, zip, rich."]


def test_a_file_of_class_names_gives_the_order_however_it_was_typed(tmp_path):
    frame = pd.DataFrame({"x": np.arange(20), "y": ["thé vert", "a, b"] * 10})
    names = written(tmp_path, "the\u0301\u00a0vert \r\n\r\na, b", "utf-8-sig")
    wanted = [[n, n % 2] for n in range(20)]
    assert rows(frame, label_column="y", class_names=str(names)) == wanted
    with pytest.raises(kerf.KerfError, match="which is empty"):
        rows(frame, label_column="y", class_names=str(written(tmp_path, "\n")))
