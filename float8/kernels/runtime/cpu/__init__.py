"""Compiling C++ with the system's compiler on first use, and calling it."""
