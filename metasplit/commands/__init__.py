"""Settings in, one call into the package, and output out. Hydra stops here."""
