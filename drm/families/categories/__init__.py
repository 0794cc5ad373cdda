"""Families for ordered and unordered categories."""
