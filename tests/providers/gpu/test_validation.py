"""The validation layer passes over a setting that it does not know, so a clean log alone would prove nothing."""

import os
from pathlib import Path

import pytest
from support.daemons import run_python

import vkfuse as vf

_TWO_WRITES_WITHOUT_A_BARRIER = """
import vulkan as vk
instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(), None)
queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=0, pQueuePriorities=[1.0])
physical = vk.vkEnumeratePhysicalDevices(instance)[0]
device = vk.vkCreateDevice(physical, vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue]), None)
buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=256, usage=vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT), None)
needs = vk.vkGetBufferMemoryRequirements(device, buffer)
info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=needs.memoryTypeBits.bit_length() - 1)
vk.vkBindBufferMemory(device, buffer, vk.vkAllocateMemory(device, info, None), 0)
pool = vk.vkCreateCommandPool(device, vk.VkCommandPoolCreateInfo(), None)
info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
commands = vk.vkAllocateCommandBuffers(device, info)[0]
vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
for value in range(2):
    vk.vkCmdFillBuffer(commands, buffer, 0, 256, value)
"""


@pytest.mark.providers("vulkan")
def test_in_the_environment_of_the_vulkan_daemon_a_missing_barrier_is_reported(provider, request):
    if request.config.getoption("--no-validation-layer"):
        pytest.skip("needs the validation layer")
    entries = Path(f"/proc/{vf.stats()['pid']}/environ").read_bytes().split(b"\0")
    environment = dict(os.fsdecode(entry).split("=", 1) for entry in entries if entry)
    assert "SYNC-HAZARD-WRITE-AFTER-WRITE" in run_python(_TWO_WRITES_WITHOUT_A_BARRIER, environment)
