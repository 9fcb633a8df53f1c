"""Messages on standard error."""

import sys
from collections.abc import Iterable


def sanitise_text(text: str) -> str:
    """Replace each non-printable character with a space, so that `text` has no newline or terminal escape sequence."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_message(message: str) -> str:
    """Return `message` as one line, prefixed with the program name."""
    return f"dynrecon: {sanitise_text(message)}"


def print_message(message: str) -> None:
    print(format_message(message), file=sys.stderr)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_message(f"note: {note}")
