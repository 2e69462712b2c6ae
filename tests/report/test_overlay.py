import numpy as np
import pytest
from PIL import ImageFont

from keras_scaled.report import captions
from keras_scaled.report.overlay import overlay, side_by_side


@pytest.mark.parametrize("shape", [(40, 60, 3), (40, 60, 1), (40, 60, 4), (40, 60)])
def test_overlay_lightness_increases_with_activation(shape):
    result = overlay(np.full(shape, 100, np.uint8), np.linspace(0, 1, 6)[None])
    assert (result.shape, result.dtype) == ((40, 60, 3), np.uint8)
    lightness = result[20, 5::10] @ [0.299, 0.587, 0.114]
    assert (np.diff(lightness) > 5).all()


def test_panels_have_equal_height_with_captions_below():
    red, green, blue = (np.full((32, 32, 3), color, np.uint8) for color in 255 * np.eye(3))
    canvas = np.array(side_by_side(red, [("first", green.repeat(3, 0).repeat(3, 1)), ("", blue)]))
    thirds = np.array_split(canvas, 3, axis=1)
    for third, panel in zip(thirds, (red, green, blue), strict=True):
        assert (third == panel[0, 0]).all(axis=-1).sum() == 224 * 224
    assert [third[234:].min() < 128 for third in thirds] == [False, True, False]


def test_long_caption_wraps_without_losing_text(caplog):
    caption = "runs/" + "0123456789" * 8 + " a few more words\n93%"
    font, lines = captions.layout_caption(caption, 200)
    assert max(map(font.getlength, lines)) <= 200
    assert "".join("".join(lines).split()) == "".join(caption.split())
    assert not caplog.text


@pytest.mark.parametrize(("name", "expected"), [("花", r"\u82b1"), ("\udce9", r"\udce9")])
def test_missing_glyph_is_escaped_with_warning(name, expected, monkeypatch, caplog):
    monkeypatch.setattr(captions, "_load_fonts", lambda: [ImageFont.load_default(15)])
    assert captions.layout_caption(f"a {name}", 200)[1] == [f"a {expected}"]
    assert "No installed font" in caplog.text
