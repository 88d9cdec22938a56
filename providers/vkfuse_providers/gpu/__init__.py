"""Kernel generation, memory and batching for any Vulkan device. A provider adds only a driver."""
