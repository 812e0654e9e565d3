"""Runs plans. To follow one tensor, read forward.py (save), executor.py (encode) and stored.py (restore)."""
