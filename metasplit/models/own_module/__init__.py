"""An `nn.Module` as the model of a run: `model._target_`, `resnet12` or `timm`. Start at `model.py`."""
