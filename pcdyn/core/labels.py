"""Labels that people type, such as subjects and conditions, and when two of them are the same."""

import unicodedata
from collections.abc import Iterable

from pcdyn.core.errors import InputError

_INVISIBLE = "Cf"  # Unicode's category of format characters, such as the zero-width space.


def canonical(label: str) -> str:
    """One spelling for text that is the same: ë is one character on Linux, and two on macOS."""
    return unicodedata.normalize("NFC", label).strip()


def folded(label: str) -> str:
    """What is left of text without its letter case, invisible characters and variant glyphs."""
    caseless = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(letter for letter in caseless if unicodedata.category(letter) != _INVISIBLE)
    return " ".join(visible.split())


def require_distinct(labels: Iterable[str], where: str) -> None:
    """Refuse canonical labels that a reader could take for one.

    They cannot be merged: s01 and S01 are probably one subject, but aa and Aa are two genotypes.
    """
    first_spellings: dict[str, str] = {}
    for label in labels:
        other = first_spellings.setdefault(folded(label), label)
        if other == label:
            continue
        if other.casefold() == label.casefold():
            cause = f"{other!r} and {label!r} differ only in letter case"
        else:
            # They look alike, so they are shown with ASCII escapes.
            cause = f"{other!a} and {label!a} differ only in spacing or Unicode form"
        raise InputError(
            f"In {where}, {cause}. If they are the same, spell them alike. If not, rename one."
        )
