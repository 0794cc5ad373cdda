"""Families for measurements."""
