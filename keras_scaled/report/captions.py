"""Font selection and line wrapping for captions that are drawn into images."""

import unicodedata
from contextlib import suppress
from functools import cache

from PIL import ImageFont

from keras_scaled.messages import warn

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
FONT_SIZE = 15
# Fonts with wide Unicode coverage on Linux, macOS and Windows, which Pillow finds by name.
_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc"),
    *("arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)
_HINT = "Noto Sans CJK covers Chinese, Japanese and Korean."
_NO_CHARACTER = "\uffff"


def layout_caption(caption: str, width: int) -> tuple[Font, list[str]]:
    """Return the installed font that best covers `caption`, and its lines wrapped to `width` px."""
    text = unicodedata.normalize("NFC", caption)
    font = min(_load_fonts(), key=lambda font: len(_find_missing_glyphs(font, text)))
    if missing := _find_missing_glyphs(font, text):
        text = "".join(c.encode("unicode_escape").decode() if c in missing else c for c in text)
        output = " ".join(text.splitlines())
        warn(
            f"No installed font can draw all of {caption!r}, so its caption reads {output}. {_HINT}"
        )
    return font, [line for part in text.splitlines() for line in _wrap_text(part, font, width)]


@cache
def _load_fonts() -> list[Font]:
    fonts: list[Font] = []
    for name in _FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, FONT_SIZE))
    return [*fonts, ImageFont.load_default(FONT_SIZE)]


def _find_missing_glyphs(font: Font, text: str) -> set[str]:
    """Return the characters that `font` would render as an empty box or in the wrong direction."""
    has_shaping = getattr(font, "layout_engine", None) == ImageFont.Layout.RAQM
    missing_glyph = bytes(font.getmask(_NO_CHARACTER))

    def is_drawable(character: str) -> bool:
        if unicodedata.category(character) in ("Cc", "Cs"):
            return False
        if not has_shaping and unicodedata.bidirectional(character) in ("R", "AL"):
            return False
        return bytes(font.getmask(character)) != missing_glyph

    return {character for character in set(text) - {" ", "\n"} if not is_drawable(character)}


def _wrap_text(text: str, font: Font, width: int) -> list[str]:
    """Wrap at spaces if possible, otherwise at any character, as paths and Chinese require."""
    lines = [""]
    for character in text:
        if lines[-1] and font.getlength(lines[-1] + character) > width:
            head, _, tail = lines[-1].rpartition(" ")
            lines[-1:] = [head, tail] if head else [lines[-1], ""]
        lines[-1] += character
    return lines
