"""Whether a user's code is still that of a stored run, whose checkpoint it is about to be given."""

from collections.abc import Mapping
from typing import Any

import torch

from metasplit.config.behaviour import agree, is_verified, stored_probes
from metasplit.config.defining_source import file_digest, own_code, source_digest
from metasplit.config.identity import short_hash
from metasplit.config.probe import probes_of
from metasplit.config.settings import Settings


def changed_code(settings: Settings, record: Mapping[str, Any], device: torch.device) -> dict[str, str]:
    """For "method.source" and "model.source", where they have changed, a hash of what they are now.

    Other initial weights are no change, since the checkpoint replaces them.
    """
    code, before, changed = own_code(settings), stored_probes(record), {}
    now = probes_of(settings, device) if code and before else {}
    for part, target in code.items():
        source = source_digest(target) if before else file_digest(target)
        is_edited = source is not None and source != record["identity"].get(f"{part}.source", source)
        is_comparable = is_verified(before.get(part)) and is_verified(now.get(part))
        if is_edited or (is_comparable and not agree(before[part], now[part], at_any_weights=True)):
            changed[f"{part}.source"] = short_hash([source, now.get(part)])
    return changed
