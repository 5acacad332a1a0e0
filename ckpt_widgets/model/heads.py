"""What model configs call their numbers of attention heads."""

from collections.abc import Mapping

HEAD_COUNTS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads")
KEY_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "num_query_groups")


def stated_groups(config: Mapping[str, object]) -> list[int]:
    """The numbers of groups that a qkv stored head by head may have, likeliest first."""
    counts = (config.get(name) for name in (*KEY_HEAD_COUNTS, *HEAD_COUNTS))
    nested = [count for inner in config.values() if isinstance(inner, dict) for count in stated_groups(inner)]
    return [count for count in counts if isinstance(count, int) and count > 0] + nested
