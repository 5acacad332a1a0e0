"""Links from values, where both sides hold the same weights. Fingerprints find them; every bit confirms them."""
