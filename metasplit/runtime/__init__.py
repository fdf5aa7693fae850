"""Where work runs: hardware, the executor and its graphs, processes and signals."""
