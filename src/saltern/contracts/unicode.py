"""The repair that all of a caller's text gets."""


def well_formed(text: str) -> str:
    """Replace each half of a surrogate pair that stands alone with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
