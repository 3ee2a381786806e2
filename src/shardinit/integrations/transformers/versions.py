"""Which releases of transformers can load weights while recording."""

OLDEST = (5, 0)


def why_too_old() -> str | None:
    """The message for a release that is older than `OLDEST`."""
    from transformers import __version__

    if tuple(map(int, __version__.split(".")[:2])) >= OLDEST:
        return None
    oldest = ".".join(map(str, OLDEST))
    return (
        f"shardinit loads weights into models of transformers {oldest} or newer, and this is "
        f"{__version__}. Run: pip install 'transformers>={oldest}'"
    )
