"""Infer the types and roles of columns, and parse their cells."""
