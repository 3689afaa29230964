"""Names that only the `mindspore` alias has. Each module's `__all__` may hold private ones."""
