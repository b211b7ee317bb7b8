"""What can go wrong in reading data and judging outputs."""


class ParityError(Exception):
    """The root of this package's errors."""


class BadInput(ParityError, ValueError):
    """The user can mend it. The message names the file and the key, column or row, and says what to change."""
