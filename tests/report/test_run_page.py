import base64
import io
import math
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_scaled import Cost
from keras_scaled.report.plots import plot_panels
from keras_scaled.report.run_page import (
    MAX_MISTAKES,
    Misclassification,
    build_curve_panels,
    write_report,
)
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.tasks.single_label import SingleLabelTask

EPOCH = {"epoch": 1, "loss": 1, "accuracy": 0.5, "val_loss": 2, "val_accuracy": 0.4, "seconds": 3}


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data, self.handle_endtag = self.tree.data, self.tree.end

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "img", "br"):
            self.tree.end(tag)


def make_mistake(name="a.jpg", score=0.9):
    return Misclassification(name, np.zeros((28, 28, 1), np.uint8), 0, 1, score, np.ones((28, 28)))


def get_text(element):
    return "".join(element.itertext())


def get_rows(page, name):
    return [list(map(get_text, row)) for row in page.findall(f".//*[@id='{name}']/tbody/tr")]


@pytest.fixture
def render_report(tmp_path):
    def write(**overrides):
        results = {
            "title": "A run",
            "history": [EPOCH | {"learning_rate": 0.1}],
            "class_names": ["cat", "dog", "eel"],
            "split": "test",
            "labels": [0, 0, 0, 1],
            "predictions": [0, 0, 1, 1],
            "mistakes": [make_mistake()],
            "cost": Cost(1234567, 89, 10),
            "facts": {"Time": "4 s"},
            "recipe": "epochs = 1",
        }
        results |= overrides
        labels, predictions = (np.array(results.pop(key), int) for key in ("labels", "predictions"))
        evaluation = Evaluation(labels, predictions, np.ones(len(labels)))
        task = SingleLabelTask(len(results["class_names"]))
        write_report(tmp_path / "report.html", task=task, evaluation=evaluation, **results)
        parser = Parser()
        parser.feed((tmp_path / "report.html").read_text("utf-8"))
        return parser.tree.close()

    return write


def test_report_shows_metrics(render_report):
    page = render_report()
    assert [get_text(value) for value in page.iter("dd")] == [
        "75.0%",
        "30.1% to 95.4%",
        "83.3%",
        "75.0%",
        "4",
        "3",
        "1",
    ]
    assert get_rows(page, "matrix") == [
        ["cat", "2", "1", "0"],
        ["dog", "0", "1", "0"],
        ["eel", "0", "0", "0"],
    ]
    assert get_rows(page, "classes") == [
        ["cat", "100.0%", "66.7%", "80.0%", "n/a", "n/a", "3"],
        ["dog", "50.0%", "100.0%", "66.7%", "n/a", "n/a", "1"],
        ["eel", *["n/a"] * 5, "0"],
    ]
    assert ["Multiply-adds per image", "1,234,567"] in get_rows(page, "facts")
    assert "cat taken for dog, 90.0%" in get_text(page)
    svg = base64.b64decode(page.find(".//img[@class='plot']").get("src").partition(",")[2])
    assert all(word in svg for word in (b"Accuracy", b"Loss", b"Learning rate", b"validation"))


@pytest.mark.parametrize("name", ['"></pre><script>x</script>&amp;', "{{ 1 }} crème 花 ورد"])
def test_report_escapes_names_and_embeds_images(render_report, name):
    page = render_report(
        title=name,
        class_names=[name, "dog", "eel"],
        mistakes=[make_mistake(name)],
        facts={name: name},
        recipe=name,
    )
    assert [e.tag for e in page.iter()] == [e.tag for e in render_report().iter()]
    texts = [
        get_text(page.find(f".//{tag}")) for tag in ("title", "h1", "pre", "bdi[@class='note']")
    ]
    assert {*texts, get_rows(page, "classes")[0][0], *get_rows(page, "facts")[-1]} == {name}
    assert all(image.get("src").startswith("data:image/") for image in page.iter("img"))


def test_report_escapes_non_utf8_file_name(render_report):
    assert r"caf\udce9.jpg" in get_text(render_report(mistakes=[make_mistake("caf\udce9.jpg")]))


def test_mistakes_are_sorted_by_confidence(render_report):
    page = render_report(mistakes=[make_mistake(str(n), n / 100) for n in range(30)])
    names = [get_text(name) for name in page.findall(".//bdi[@class='note']")]
    assert names == [str(29 - n) for n in range(MAX_MISTAKES)]


@pytest.mark.parametrize("classes", [1000, 2000])
def test_confusion_matrix_is_image_for_many_classes(render_report, classes):
    page = render_report(
        class_names=list(map(str, range(classes))), labels=[0, 0], predictions=[classes - 1] * 2
    )
    data = page.find(".//img[@class='picture']").get("src").partition(",")[2]
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(data))).convert("L"))
    assert np.argwhere(picture < 255).tolist() == [[0, 999]]
    assert get_rows(page, "confusions") == [["0", str(classes - 1), "2"]]
    assert len(get_rows(page, "classes")) == classes


def test_report_handles_empty_run(render_report):
    page = render_report(history=[], labels=[], predictions=[], mistakes=[])
    assert "There are none." in get_text(page)
    assert get_text(page.find(".//dd")) == "n/a"


def test_curves_omit_non_finite_values(render_report):
    history = [EPOCH, EPOCH | {"epoch": 2, "loss": math.nan, "val_loss": math.inf}]
    points = [(line.x, line.y) for panel in build_curve_panels(history) for line in panel.series]
    assert points == [([1, 2], [50, 50]), ([1, 2], [40, 40]), ([1], [1]), ([1], [2])]
    assert render_report(history=history).find(".//img[@class='plot']") is not None


@settings(max_examples=10)
@given(st.lists(st.floats(0, allow_infinity=False, width=32), min_size=1, max_size=40))
def test_curves_preserve_values(values):
    (panel,) = build_curve_panels(
        [{"epoch": epoch, "loss": loss} for epoch, loss in enumerate(values, 1)]
    )
    assert panel.series[0].y == values
    assert "<svg" in plot_panels([panel])
