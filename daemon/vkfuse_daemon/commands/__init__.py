"""The commands of `vkfuse` other than `serve`, `stop` and `status`. Some are clients, and use the SDK."""
