"""Every private name of another library that float8 uses. tests/compat names any that a new release drops."""
