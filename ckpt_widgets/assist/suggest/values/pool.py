"""One side's tensors: their fingerprints, and which of them have a link."""

from collections import defaultdict

from ckpt_widgets.assist.links import Keys
from ckpt_widgets.assist.suggest.values.fingerprints import Fingerprint, Records, fingerprint, has_numbers
from ckpt_widgets.assist.suggest.values.relations import Cells
from ckpt_widgets.core.dtypes import is_floating


class Pool:
    def __init__(self, records: Records, *, may_be_cast: bool) -> None:
        self.records, self._may_be_cast = records, may_be_cast
        self.used: set[str] = set()
        self._prints: dict[tuple[str, str], Fingerprint] = {}

    def left(self) -> list[str]:
        return [key for key, record in self.records.items() if key not in self.used and has_numbers(record)]

    def by_print(self, dtype: str, *, used_too: bool = False) -> dict[int, list[str]]:
        """The keys that have or could get this dtype, by their fingerprint in it."""
        found = defaultdict(list)
        for key, record in self.records.items():
            fits = record.dtype == dtype or (self._may_be_cast and is_floating(record.dtype) == is_floating(dtype))
            if fits and has_numbers(record) and (used_too or key not in self.used):
                found[self.print_of(key, dtype).total].append(key)
        return found

    def print_of(self, key: str, dtype: str) -> Fingerprint:
        record = self.records[key]
        rounding = dtype if is_floating(dtype) and dtype not in (record.dtype, "float64") else "float32"
        if (key, rounding) not in self._prints:
            self._prints[key, rounding] = fingerprint(record, rounding)
        return self._prints[key, rounding]

    def is_constant(self, key: str) -> bool:
        return self.print_of(key, self.records[key].dtype).is_constant

    def cells(self, keys: Keys) -> Cells:
        return [[self.records[key] for key in part] for part in keys]
