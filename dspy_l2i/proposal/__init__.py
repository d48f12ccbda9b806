"""Prompting a writer model for instructions, and parsing and filtering its replies."""
