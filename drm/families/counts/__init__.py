"""Families for counts without an upper limit."""
