"""Tells other libraries' classes apart without importing them."""


def is_a(module: object, class_name: str) -> bool:
    """Tells whether the object's class, or one that this derives from, has this name."""
    return any(cls.__name__ == class_name for cls in type(module).__mro__)
