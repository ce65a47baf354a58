import gc


def pytest_collection_finish():
    """Exempt the imported libraries from garbage collection, which would scan them again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
