"""The reader of TripAdvisor's LARA data set: a text file per hotel, with tagged lines for each review."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from engine.data.readers.files import File
from engine.data.readers.json_records import convert_records

RATINGS = ("overall", "value", "rooms", "location", "cleanliness", "checkin", "service", "business")
MISSING = ("-1", "0")
ANONYMOUS = ("A TripAdvisor Member", "lass=")
_HOTEL = re.compile(r"/hotel_(\d+)(?:_parsed)?\.(?:txt|dat)$")
_FIELD = re.compile(r"^<(Author|Date|Rating)>(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class HotelFile(File):
    def read_tables(self) -> Iterator[pa.Table]:
        """See `Partition.read_tables`."""
        hotel, review = _HOTEL.findall(self.name)[0], {}
        records: list[dict[str, str | None]] = []
        with self.open() as (file, _):
            # The review text mixes encodings, and is not used.
            for tag, text in _FIELD.findall(file.read().decode("utf-8-sig", "backslashreplace")):
                review[tag] = text.strip()
                if tag == "Rating":
                    if len(values := text.split()) != len(RATINGS):
                        raise ValueError(
                            f"review {len(records) + 1} has {len(values)} ratings, not {len(RATINGS)}"
                        )
                    ids = {"user": review.get("Author"), "item": hotel, "date": review.get("Date")}
                    records.append(ids | dict(zip(RATINGS, values, strict=True)))
                    review = {}
        yield convert_records(records)


def find_hotel_files(files: Sequence[File]) -> list[HotelFile]:
    """Return those of `files` that have LARA's file names."""
    return [HotelFile(**vars(file)) for file in files if _HOTEL.search(file.name)]
