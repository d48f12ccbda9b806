"""Copying, inspecting and tracing a DSPy program, and rendering its values as text."""
