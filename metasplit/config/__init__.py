"""Assembles the settings, composes the YAML files and derives the identity of a run."""
