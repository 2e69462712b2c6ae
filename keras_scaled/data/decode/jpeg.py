"""Detect truncated JPEGs that libjpeg decodes without an error.

libjpeg accepts an end marker anywhere. It renders the scans that it has received, and fills the
blocks that it has not received with gray. Marker syntax: ITU-T T.81, annex B.
"""

import re
from typing import NamedTuple

SEQUENTIAL_FRAMES = (0xC0, 0xC1)
PROGRESSIVE_FRAME = 0xC2
START_OF_SCAN = 0xDA
END_OF_IMAGE = 0xD9
COEFFICIENTS_PER_BLOCK = 64
FILL_VALUE = 128
"""The value of every sample in a block that a sequential JPEG lacks."""

# Excludes stuffed bytes, restart markers, the start marker and padding, which have no length field.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")


class ScanSummary(NamedTuple):
    """What the scan headers of a JPEG declare.

    Attributes:
        progressive: the scans refine the whole image, instead of each holding final blocks.
        complete: the scans cover every bit of every coefficient of every component.
        data_start: the offset of the last scan's entropy-coded data.
    """

    progressive: bool
    complete: bool
    data_start: int


def summarize_scans(content: bytes) -> ScanSummary | None:
    """Parse the headers of the first image. Return None unless it is Huffman-coded DCT."""
    frame_marker = None
    missing_count = offset = 0
    while (match := _MARKER.search(content, offset)) and match[0][1] != END_OF_IMAGE:
        marker = match[0][1]
        offset = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        segment = content[match.end() + 2 : offset]
        if marker in (*SEQUENTIAL_FRAMES, PROGRESSIVE_FRAME) and len(segment) > 5:
            frame_marker = marker
            missing_count = COEFFICIENTS_PER_BLOCK * segment[5]
        elif marker == START_OF_SCAN and len(segment) > 3 and offset <= len(content):
            if frame_marker is None:
                return None
            first, last, approximation = segment[-3:]
            if frame_marker != PROGRESSIVE_FRAME:
                missing_count -= segment[0] * COEFFICIENTS_PER_BLOCK
            elif approximation % 16 == 0:  # The scan holds the least significant bit.
                missing_count -= segment[0] * (last - first + 1)
            if missing_count <= 0:
                break
    if frame_marker is None:
        return None
    return ScanSummary(frame_marker == PROGRESSIVE_FRAME, missing_count <= 0, offset)
