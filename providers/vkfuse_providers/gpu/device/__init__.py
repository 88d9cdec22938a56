"""The Vulkan device: which one, what it can do, and its fences."""
