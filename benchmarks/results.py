"""Measurements, as a file with one JSON record to a line."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Works = dict[str, dict[str, Record]]


class Results:
    """Saved after each record, so that a run that is cut short loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def add(self, work: str, side: str, measure: Callable[[], Record | None]) -> None:
        try:
            figures = measure()
        except Exception as error:
            figures = {"failure": f"{type(error).__name__}: {error}"}
        if figures:
            with self.path.open("a") as file:
                print(json.dumps({"work": work, "side": side, **figures}), file=file)


def read(paths: Iterable[Path]) -> list[Record]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def by_work(records: Iterable[Record]) -> Works:
    """Each side's latest figures under the default tiles. One that failed has none."""
    works: Works = defaultdict(dict)
    for record in records:
        if not (record.get("variant") or record.get("omitted")):
            works[record["work"]][record["side"]] = record
            if "failure" in record:
                del works[record["work"]][record["side"]]
    return works
