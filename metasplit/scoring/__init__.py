"""From weights to figures or labels: evaluation, rescoring, prediction and adaptation."""
