"""Amounts are whole nano-dollars, so that sums are exact. Tokens state their caps in cents."""

PER_CENT = 10**7
PER_DOLLAR = 10**9


def as_text(nanos: int) -> str:
    """In dollars, exactly, with at least the two usual decimals."""
    dollars, rest = divmod(nanos, PER_DOLLAR)
    return f"{dollars}.{f'{rest:09}'.rstrip('0'):0<2}"


def from_text(text: str) -> int:
    """The inverse of `as_text`."""
    dollars, _, rest = text.partition(".")
    return int(dollars) * PER_DOLLAR + int(f"{rest:0<9}")
