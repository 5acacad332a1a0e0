"""The files of a model's folder that only make sense together, such as those of one tokenizer."""

from fnmatch import fnmatchcase

from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, CONFIG_FILE
from ckpt_widgets.model.quantization.plain import SETTINGS_FILES

CONFIG, GENERATION, TOKENIZER, PROCESSOR, CODE = "config", "generation config", "tokenizer", "processor", "code"

_VOCABULARY = (
    *("tokenizer.json", "tokenizer.model*", "vocab*.json", "vocab*.txt", "merges.txt", "*.tiktoken", "tiktoken.model"),
    *("tekken.json", "spiece.model", "sentencepiece*.model", "spm*.model", "*.spm", "bpe.codes", "entity_vocab.json"),
)
_CHAT_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_FAMILIES = {
    CONFIG: (
        CONFIG_FILE,
        ADAPTER_CONFIG_FILE,
        "params.json",
        "open_clip_config.json",
        "model_index.json",
        *SETTINGS_FILES,
    ),
    GENERATION: ("generation_config.json",),
    TOKENIZER: (
        *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
        *_VOCABULARY,
        *_CHAT_TEMPLATES,
    ),
    PROCESSOR: ("*processor_config.json",),
    CODE: ("*.py",),
}


def family_of(name: str) -> str:
    """Empty for a file that we do not know."""
    return next((family for family, patterns in _FAMILIES.items() if _matches(name, patterns)), "")


def is_vocabulary(name: str) -> bool:
    return _matches(name, _VOCABULARY)


def is_chat_template(name: str) -> bool:
    return _matches(name, _CHAT_TEMPLATES)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and ("/" in name) == ("/" in pattern) for pattern in patterns)
