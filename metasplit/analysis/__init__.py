"""Statistics, tables and plots from finished runs."""
