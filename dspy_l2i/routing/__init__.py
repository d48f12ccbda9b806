"""Per-input selection of instructions and demos: everything that runs when a program is served."""
