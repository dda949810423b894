"""Which releases of transformers the integration works with."""

OLDEST_TRANSFORMERS = "5.17"  # as in pyproject.toml


def has_transformers(oldest: str) -> bool:
    import transformers
    from packaging.version import Version  # transformers requires it

    return Version(transformers.__version__).release >= Version(oldest).release
