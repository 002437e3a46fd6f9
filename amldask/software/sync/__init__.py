"""Bringing live nodes up to date, after a reload or a `sync`."""
