"""A slot travels one way: scheduler (when), admission (whether), executor (how), journal."""
