"""Making one adapter from others: repaired, combined, resized, extracted, ported, or in another style."""
