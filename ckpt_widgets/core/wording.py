"""Numbers and lists as they read in messages."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str = "") -> str:
    """`counted(2, "tensor")` is "2 tensors"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[object], most: int = 3) -> str:
    """The first few names, and how many are left out."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def format_bytes(count: float) -> str:
    """Decimal units, as the Hub and most file managers show them."""
    return _abbreviate(count, (" B", " kB", " MB", " GB", " TB", " PB"))


def format_count(count: float) -> str:
    return _abbreviate(count, ("", " K", " M", " B", " T"))


def _abbreviate(amount: float, units: tuple[str, ...]) -> str:
    power = 0
    while abs(amount) >= 999.5 and power < len(units) - 1:
        amount, power = amount / 1000, power + 1
    return f"{amount:.3g}{units[power]}"
