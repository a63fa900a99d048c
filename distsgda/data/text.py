"""From bytes to text with charset-normalizer, and a table's delimiter with CleverCSV."""

import io
import re

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DELIMITERS = [",", ";", "\t", "|", " "]
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 2**16, 400


def decode(content: bytes) -> str:
    """A file's text. It raises `UnicodeError` if no usual encoding fits."""
    from charset_normalizer import from_bytes

    # A table is no prose, so no amount of "mess" rules an encoding out.
    best = from_bytes(content, cp_isolation=_ENCODINGS, threshold=100).best()
    if best is None:
        raise UnicodeError
    return str(best)


def find_delimiter(text: str) -> str | None:
    """What separates the fields in the first lines, if anything does."""
    import clevercsv

    lines = io.StringIO(text[:_SAMPLE_CHARACTERS], None).readlines()[:_SAMPLE_LINES]
    sample = "".join(lines[:-1] or lines)
    # Aligned columns have runs of spaces, which stand for one.
    sample = re.sub(r"(?m)^ +| +$|( ) +", r"\1", sample)
    try:
        dialect = clevercsv.Sniffer().sniff(sample, _DELIMITERS)
    except clevercsv.Error as error:
        raise ValueError(error) from None
    return dialect.delimiter if dialect else None
