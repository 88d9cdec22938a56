"""The driver that records Vulkan commands itself, into objects that a maker has made."""
