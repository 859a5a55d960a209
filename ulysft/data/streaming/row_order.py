"""Decides the order of a stream's rows: file after file, or with the rows of several sources interleaved."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import count, islice
from typing import NamedTuple

from ulysft.data.packing.mixture import weighted_row_count
from ulysft.data.packing.order import Row
from ulysft.data.streaming.windows import Place, Window, WindowReader, start_of_pass

RowsWithPlaces = Generator[tuple[Row, Place], None, None]
Report = Callable[[Window], None]


class StreamedSource(NamedTuple):
    """Files that are read together, and the number of passes over them in an epoch."""

    reader: WindowReader
    weight: float = 1.0

    def rows_per_epoch(self) -> int:
        """Count the rows that the source adds to an epoch. It is an estimate if the reader cannot count its rows."""
        return weighted_row_count(self.reader.estimated_rows, self.weight)


class InFileOrder:
    """An epoch is one pass over all files."""

    def __init__(self, reader: WindowReader) -> None:
        self._reader = reader

    def first_place(self) -> Place:
        return start_of_pass(0)

    def rows_of_epoch(self, place: Place, report: Report) -> RowsWithPlaces:
        """Yield the rows from `place` to the end of its epoch, each with the place at which to resume after it."""
        return self._reader.rows_of_pass(place, report)

    def next_epoch(self, place: Place) -> Place:
        """Return the beginning of the epoch after the one that has ended at `place`."""
        return start_of_pass(place["epoch"] + 1)


class Interleaved:
    """The rows of each source are spread evenly over an epoch. The methods are those of `InFileOrder`.

    A source with a whole number as its weight is read exactly that many times. Any other gives a quota of rows, and
    continues from there in the next epoch. A place holds a place in each source, with that source's `quota` and the
    number of rows `taken` in this epoch. The quota is stored because it may rest on an estimate.
    """

    def __init__(self, sources: list[StreamedSource]) -> None:
        self._sources = sources

    def first_place(self) -> Place:
        places = [start_of_pass(0) | {"quota": source.rows_per_epoch(), "taken": 0} for source in self._sources]
        return {"epoch": 0, "sources": places}

    def rows_of_epoch(self, place: Place, report: Report) -> RowsWithPlaces:
        epoch = place["epoch"]
        places = list(place["sources"])
        with ExitStack() as stack:
            unfinished = {
                index: stack.enter_context(closing(_rows_of_source(source, places[index], epoch, report)))
                for index, source in enumerate(self._sources)
            }
            while unfinished:
                # The next row comes from the source that is furthest behind its quota.
                index = min(unfinished, key=lambda index: (places[index]["taken"] + 0.5) / places[index]["quota"])
                row_and_place = next(unfinished[index], None)
                if row_and_place is None:
                    del unfinished[index]
                    continue
                row, place_in_source = row_and_place
                places[index] = place_in_source | {"quota": places[index]["quota"], "taken": places[index]["taken"] + 1}
                yield row, {"epoch": epoch, "sources": list(places)}

    def next_epoch(self, place: Place) -> Place:
        epoch = place["epoch"] + 1
        places = []
        for source, place_in_source in zip(self._sources, place["sources"], strict=True):
            restart = start_of_pass(epoch * int(source.weight)) if source.weight.is_integer() else {}
            places.append(place_in_source | restart | {"taken": 0})
        return {"epoch": epoch, "sources": places}


def _rows_of_source(source: StreamedSource, place: Place, epoch: int, report: Report) -> RowsWithPlaces:
    """Yield the rows that a source has yet to give in `epoch`."""
    first_pass = place["epoch"]
    is_whole = source.weight.is_integer()
    passes = range(first_pass, (epoch + 1) * int(source.weight)) if is_whole else count(first_pass)
    rows_left = None if is_whole else place["quota"] - place["taken"]
    for passes_done in passes:
        if rows_left == 0:
            return
        start = place if passes_done == first_pass else start_of_pass(passes_done)
        with closing(source.reader.rows_of_pass(start, report)) as rows:
            for row_and_place in islice(rows, rows_left):
                yield row_and_place
                if rows_left is not None:
                    rows_left -= 1
