from collections import Counter
from html.parser import HTMLParser

import pytest
import tensorflow as tf
from keras import layers

from kerf.reports.charts import chart
from tests.helpers import chain, noise, quick

NAME = "<img src=x onerror=alert(1)>\"'&amp;"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    stack = [layers.Conv2D(16, 3, activation="relu", name=name) for name in ("first", "second")]
    stack += [layers.Flatten(), layers.Dense(8), layers.Dense(32, name="kept"), layers.Dense(3)]
    model, folder = chain((8, 8, 1), *stack), tmp_path_factory.mktemp("report")
    flags = {"search": "ddpg", "rollouts": 8, "finetune_steps": 10, "skip_layers": "kept"}
    flags |= {"channel_multiple": 1, "exports": "keras", "tensorboard": True, "output_dir": folder}
    flags |= {"include_samples": True}
    return folder, quick(model, noise(200, 8, 8, 1), learner="channel-pruned", **flags)


def test_the_page_holds_the_whole_run_and_needs_no_other_file(run):
    folder, result = run
    page = Page((folder / "report.html").read_text("utf-8"))
    assert f"{(folder / 'model.keras').stat().st_size:,}" in page.texts
    assert {"first", "second", "kept"} <= set(page.texts)
    first = result.report["stages"][0]["trials"][0]
    assert f"uniform {first['divergence']:.3g}" in page.texts
    assert page.tags["circle"] == len(result.report["stages"][0]["trials"])
    assert (page.tags["svg"], page.tags["img"], page.tags["script"]) == (2, 16, 0)
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(link.startswith("data:image/png") for link in links)


def test_names_stay_text_in_the_page_and_in_a_notebook():
    model = chain((4,), layers.Dense(8, name=NAME), layers.Dense(2))
    model.name = NAME
    frame = Page(quick(model, noise(50, 4))._repr_html_())
    assert frame.tags == {"iframe": 1}
    page = Page(dict(frame.attributes)["srcdoc"])
    assert (page.texts.count(NAME), page.tags["img"]) == (2, 0)


def test_tensorboard_gets_the_reports_curves(run):
    folder, result = run
    (file,) = (folder / "tensorboard").iterdir()
    events = map(
        tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(str(file)).as_numpy_iterator()
    )
    values = [value for event in events for value in event.summary.value]
    losses = [value.simple_value for value in values if value.tag == "fine-tuning/loss"]
    assert losses == pytest.approx(result.report["recovery"]["loss_curve"])


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ((0.37, 4.3), ["0.5", "1", "2"]),
        ((0.004, 170), ["0.01", "0.1", "1", "10", "100"]),
        ((2.31, 2.9), ["2.2", "2.4", "2.6", "2.8", "3"]),
    ],
)
def test_an_axis_has_round_ticks(values, ticks):
    texts = Page(str(chart(("x", "y"), list(enumerate(values, 1))))).texts
    assert texts[: texts.index("0")] == ticks
