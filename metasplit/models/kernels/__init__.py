"""The heavy operations of Conv-4: in PyTorch for any device, and in C for the CPU."""
