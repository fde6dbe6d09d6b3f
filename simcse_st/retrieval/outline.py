"""The headings and front matter of a document in Markdown or reStructuredText."""

import re
from typing import NamedTuple

import numpy as np

# In letters and digits. A section may be one short answer, but a piece of a section must exceed a hard-wrapped line.
MIN_SECTION_LENGTH = 40
MIN_PIECE_LENGTH = 80
_FRONT_MATTER_PATTERN = re.compile(r"(---|\+\+\+)[ \t\r]*\n(?=[\w-]+ *[:=]).*?\n\1[ \t\r]*(?:\n|\Z)", re.DOTALL)
_ATX_HEADING_PATTERN = re.compile(r"(#{1,6})[ \t]+(\S.*)")
_UNDERLINE_PATTERN = re.compile(r"""([-=~^"'`#*+])\1{2,}""")
_FENCE_PATTERN = re.compile(r"\s*(`{3,}|~~~)(?![`~])[^`]*")


class Heading(NamedTuple):
    """A heading, with the offsets of its lines. A lower `level` encloses the higher ones that follow it."""

    start: int
    stop: int
    level: int
    title: str


class Outline:
    """The structure of one text. Its body is everything but its headings and front matter.

    Args:
        text: A document.

    Attributes:
        front_matter_length: The length of a leading block of YAML or TOML metadata, or 0.
        headings: The headings, in order.
    """

    def __init__(self, text: str) -> None:
        front_matter = _FRONT_MATTER_PATTERN.match(text)
        self.front_matter_length = front_matter.end() if front_matter else 0
        self.headings = _find_headings(text, self.front_matter_length)
        is_body = np.fromiter(map(str.isalnum, text), bool, len(text))
        is_body[: self.front_matter_length] = False
        for heading in self.headings:
            is_body[heading.start : heading.stop] = False
        self._body_offsets = np.flatnonzero(is_body)
        self._text_length = len(text)

    def is_stray(self, start: int, stop: int, min_length: int = MIN_SECTION_LENGTH) -> bool:
        """Return whether `text[start:stop]` has fewer than `min_length` letters and digits of body."""
        first, last = self._body_offsets.searchsorted([start, stop])
        return bool(last - first < min_length)

    def list_section_bounds(self) -> list[int]:
        """Return 0, the offsets of the headings that start sections, and the text's length. No section is stray."""
        bounds = [0]
        for heading in self.headings:
            if not self.is_stray(bounds[-1], heading.start) and not self.is_stray(heading.start, self._text_length):
                bounds.append(heading.start)
        return [*bounds, self._text_length]

    def get_heading_path(self, start: int, stop: int) -> str:
        """Return the titles that enclose the whole body of `text[start:stop]`, as "Guide > Install"."""
        first, last = self._body_offsets.searchsorted([start, stop])
        body_start, body_end = self._body_offsets[[first, last - 1]] if first < last else (start, start)
        path: list[Heading] = []
        for heading in self.headings:
            if heading.start > body_end:
                break
            path = [parent for parent in path if parent.level < heading.level]
            if heading.start <= body_start:
                path.append(heading)
        return " > ".join(heading.title for heading in path)


def _find_headings(text: str, offset: int) -> list[Heading]:
    """Find the `# Title` lines and underlined titles from `offset` on, outside fenced code."""
    headings = []
    underline_levels: dict[tuple[str, bool], int] = {}  # reStructuredText ranks styles by their first use
    open_fence = ""
    title = overline = ""  # of the block of adjacent lines that may be about to be underlined
    block_start = offset
    block_line_count = 0
    for raw_line in text[offset:].split("\n"):
        line = raw_line.rstrip()
        stop = offset + len(raw_line)
        is_rule = bool(_UNDERLINE_PATTERN.fullmatch(line))
        ends_block = True
        if open_fence:
            if line.lstrip().startswith(open_fence) and not line.lstrip().strip(open_fence[0]):
                open_fence = ""
        elif is_rule and title and block_line_count == 1 + bool(overline) and _is_underline(line, title):
            level = underline_levels.setdefault((line[0], bool(overline)), len(underline_levels) + 1)
            headings.append(Heading(block_start, stop, level, title))
        elif fence := _FENCE_PATTERN.fullmatch(line):
            open_fence = fence[1]
        elif atx_heading := _ATX_HEADING_PATTERN.fullmatch(line):
            headings.append(Heading(offset, stop, len(atx_heading[1]), atx_heading[2].removesuffix("¶").rstrip()))
        elif line:
            ends_block = False
            if not block_line_count:
                block_start = offset
                overline = line if is_rule else ""
            block_line_count += 1
            title = "" if is_rule else line.strip()
        if ends_block:
            block_line_count = 0
            title = ""
        offset = stop + 1
    return headings


def _is_underline(line: str, title: str) -> bool:
    """Markdown allows a short underline of = or -. reStructuredText requires one as long as the title."""
    return line[0] in "=-" or (len(line) >= len(title) and line != "```")
