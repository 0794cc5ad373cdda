"""Families for two responses."""
