"""Times the meta-step beside a plain PyTorch loop and torchopt."""
