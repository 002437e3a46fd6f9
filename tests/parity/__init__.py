"""Small, ordinary programs, each run in one process and on the stand-in. `tests/test_parity.py` compares."""
