"""Detection of non-English text. The default text encoders support only English."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gestures.speech.text_encoder.word_embeddings import TextEncoder

# Frequent words of English and of other Latin-script languages. No word is in both lists.
_ENGLISH_TEXT = """the and of to that it you this with for are have not but they what be my we your
he she his her at from there will can would it's i'm don't is was i in on about just like when"""
_FOREIGN_TEXT = """el la los las que de del y es un una por para con como muy pero está hola gracias
le les des du et est une je vous nous pas dans ce qui avec bonjour der das und ist nicht ich ein
eine zu mit sie wir auf il che di non sono della questo ciao não uma você os em het een ik niet och
att jag det är się nie jest bir ve bu yang dan ini"""
ENGLISH_STOP_WORDS = frozenset(_ENGLISH_TEXT.split())
_FOREIGN_STOP_WORDS = frozenset(_FOREIGN_TEXT.split())
# Common words of 12 languages, which an English vocabulary splits into subword tokens.
_PROBE_WORDS = "porque toujours nicht muito niet också jest çok tidak который ليس नहीं"


def is_english(words: Sequence[str], declared_language: str = "") -> bool:
    """Whether lowercase `words` may be English. A `declared_language` name or code overrides."""
    if declared_language:
        return declared_language.lower().startswith("en")
    words = [word for word in words if word[:1].isalpha()]
    non_latin_count = sum("LATIN" not in unicodedata.name(word[0], "") for word in words)
    english_count = sum(word in ENGLISH_STOP_WORDS for word in words)
    foreign_count = sum(word in _FOREIGN_STOP_WORDS or not word.isascii() for word in words)
    return not (
        non_latin_count > 0.3 * len(words)
        or foreign_count > max(2 * english_count, 1, 0.1 * len(words))
        or (len(words) >= 30 and english_count < 0.04 * len(words))
    )


@cache
def is_multilingual(encoder: TextEncoder) -> bool:
    """Inspect the vocabulary, because the name of a local encoder directory is arbitrary."""
    token_ids = list(map(encoder.load_tokenizer(), _PROBE_WORDS.split()))
    # Three IDs are one word token between two special tokens. The set counts [UNK] only once.
    whole_word_ids = {ids[1] for ids in token_ids if len(ids) == 3}
    return len(whole_word_ids) > len(token_ids) / 2
