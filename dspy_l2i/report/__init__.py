"""The events of a compile, the report that is built from them, and its renderers."""
