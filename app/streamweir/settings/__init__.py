from streamweir.settings.loading import Configuration, load_config
from streamweir.settings.root import Settings

__all__ = ["Configuration", "Settings", "load_config"]
