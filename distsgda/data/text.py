"""From bytes to text with chardet, and a table's delimiter with CleverCSV."""

import io
import re

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
"""A table has too few letters to tell other encodings apart."""
_DELIMITERS = [",", ";", "\t", "|", " "]
_SAMPLE_CHARACTERS, _MOST_CHARACTERS = 2**16, 2**20
_FEWEST_LINES, _MOST_LINES = 5, 400


def decode(content: bytes) -> str:
    """A file's text. It raises `UnicodeError` if no usual encoding fits."""
    import chardet

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError
    return content.decode(found["encoding"])


def find_delimiter(text: str) -> str | None:
    """What separates the fields in the first lines, if anything does."""
    import clevercsv

    start = text[:_MOST_CHARACTERS]
    lines = io.StringIO(start, None).readlines()
    lines = lines if start == text else lines[:-1] or lines
    usual = start.count("\n", 0, _SAMPLE_CHARACTERS) or start.count("\r", 0, _SAMPLE_CHARACTERS)
    sample = "".join(lines[: min(max(usual, _FEWEST_LINES), _MOST_LINES)])
    # Spaces that only align the columns would count as delimiters.
    sample = re.sub(r"(?m)^ +| +$| *([,;|\t]) *|( ) +", r"\1\2", sample)
    try:
        dialect = clevercsv.Sniffer().sniff(sample, _DELIMITERS)
    except clevercsv.Error as error:
        raise ValueError(error) from None
    return dialect.delimiter if dialect else None
