"""Calls any `nn.Module` with each task's weights, for `train` and `MetaLearner` alike.

Start at `bridge.py`. One call is made by `calling.py`, with `module_state.py`, `plain_forms.py` and `switches.py`, and
`frozen_front.py` skips the layers that come before any learned weight. The checks run on a `sample.py`: `first_use.py`
and `caches.py` at once, and `batching.py` and `second_order.py` when they are first needed.
"""
