"""Conversion of DataFrames, Hugging Face datasets and lists of dicts to examples."""
