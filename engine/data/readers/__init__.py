"""Readers of files and in-memory sources. They yield Arrow tables of text, so no id is parsed as a number.

No Arrow thread may hold a Python object (a file, bytes or a callback): a thread that releases one during
interpreter shutdown aborts the process.
"""

BATCH_ROWS = 65_536
MAX_LINE_BYTES = 4 << 20

# Keys of the schema metadata that a reader attaches to its tables. `inspect` shows the first four.
DETECTED_KEYS = FORMAT, COMPRESSION, ENCODING, SEPARATOR = tuple(
    f"multicrit.{name}" for name in ("format", "compression", "encoding", "separator")
)
HEADERLESS = "multicrit.headerless"
ABOVE_HEADER = "multicrit.above_header"  # "COUNT FIRST_ROW", of the non-empty rows above the header
DECIMAL = "multicrit.decimal"  # the `decimal` option, if it is set
EXPLODED = "multicrit.exploded"  # a JSON array of the list columns that were exploded into rows
FROM_PATH = "multicrit.from_path"  # the Hive partition columns, separated by slashes
