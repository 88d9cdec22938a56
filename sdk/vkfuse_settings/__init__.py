"""Settings, the runtime directory where clients and the daemon meet, and what their processes ask of Linux."""

from vkfuse_settings.runtime import RuntimeDir
from vkfuse_settings.settings import Settings, SettingsError, load_settings

__all__ = ["RuntimeDir", "Settings", "SettingsError", "load_settings"]
