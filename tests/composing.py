import hydra

from metasplit.commands import train
from metasplit.config.composition import CONFIGS


def settings_of(*overrides):
    """What `metasplit train` makes of these words."""
    train.register()
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return train.settings_of(hydra.compose("config", list(overrides)))
