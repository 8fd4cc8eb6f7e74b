"""Case and accent folding."""

import unicodedata

# Removes the diacritics of Latin, Greek and Cyrillic, and maps the letters that Unicode does not decompose.
# The marks of other scripts are kept, since they distinguish words.
_FOLDING_TABLE = dict.fromkeys(range(0x300, 0x370))
_FOLDING_TABLE |= str.maketrans("øłđħ\N{LATIN SMALL LETTER DOTLESS I}", "oldhi")


def fold_text(text: str) -> str:
    """Return `text` in lower case and without accents, so that "Zürich" and "ZURICH" are equal."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKD", text).casefold().translate(_FOLDING_TABLE)
