"""The conformance kit, which `vkfuse providers test` runs. It calls a provider as the daemon would, in this process."""

from vkfuse_providers.conformance.kit import Outcome, check_operation, check_provider, check_replacement

__all__ = ["Outcome", "check_operation", "check_provider", "check_replacement"]
