"""Settings, and the runtime directory where clients and the daemon meet."""

from vkfuse_settings.runtime import RuntimeDir
from vkfuse_settings.settings import Settings, SettingsError, load_settings

__all__ = ["RuntimeDir", "Settings", "SettingsError", "load_settings"]
