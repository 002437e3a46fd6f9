"""Deciding, apart from acting: layouts, job descriptions, cost and the scaling policy."""
