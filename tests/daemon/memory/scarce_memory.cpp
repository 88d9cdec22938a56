// A Vulkan layer for a device whose memory other programs have: it refuses what the budget still promises.
// The file $SCARCE_MEMORY holds how many bytes may be allocated at once, and then perhaps how many allocations may ever
// succeed. $SCARCE_MEMORY.PID has the same two numbers so far. While a file $SCARCE_MEMORY.PID.vkSomething exists,
// the next call of that name deletes it and fails.
#include <unistd.h>
#include <vulkan/vk_layer.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

static PFN_vkGetInstanceProcAddr next_of_instance;
static PFN_vkGetDeviceProcAddr next_of_device;
static VkDevice device;
static std::mutex lock;
static std::map<VkDeviceMemory, VkDeviceSize> sizes;
static unsigned long long taken, granted;

#define NEXT(name) ((PFN_##name)next_of_device(device, #name))

static bool is_allowed(VkDeviceSize wanted) {
    unsigned long long nbytes = -1, allocations = -1;
    if (FILE *file = fopen(getenv("SCARCE_MEMORY"), "r")) {
        fscanf(file, "%llu %llu", &nbytes, &allocations);
        fclose(file);
    }
    return taken + wanted <= nbytes && granted < allocations;
}

static std::string own_file() { return std::string(getenv("SCARCE_MEMORY")) + "." + std::to_string(getpid()); }

static void count(long long change) {
    FILE *file = fopen(own_file().c_str(), "w");
    fprintf(file, "%llu %llu", taken += change, granted += change > 0);
    fclose(file);
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *host,
                               VkDeviceMemory *memory) {
    std::lock_guard<std::mutex> held(lock);
    if (!is_allowed(info->allocationSize)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkResult result = NEXT(vkAllocateMemory)(device, info, host, memory);
    if (result == VK_SUCCESS) count(sizes[*memory] = info->allocationSize);
    return result;
}

static void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks *host) {
    std::lock_guard<std::mutex> held(lock);
    count(-sizes[memory]);
    sizes.erase(memory);
    NEXT(vkFreeMemory)(device, memory, host);
}

static bool is_refused(const char *name) { return !unlink((own_file() + "." + name).c_str()); }

#define REFUSABLE(name, parameters, arguments) \
    static VkResult name parameters { \
        return is_refused("vk" #name) ? VK_ERROR_OUT_OF_DEVICE_MEMORY : NEXT(vk##name) arguments; \
    }

REFUSABLE(CreateDescriptorPool,
          (VkDevice, const VkDescriptorPoolCreateInfo *info, const VkAllocationCallbacks *host, VkDescriptorPool *made),
          (device, info, host, made))
REFUSABLE(AllocateDescriptorSets, (VkDevice, const VkDescriptorSetAllocateInfo *info, VkDescriptorSet *made),
          (device, info, made))
REFUSABLE(AllocateCommandBuffers, (VkDevice, const VkCommandBufferAllocateInfo *info, VkCommandBuffer *made),
          (device, info, made))
REFUSABLE(CreateCommandPool,
          (VkDevice, const VkCommandPoolCreateInfo *info, const VkAllocationCallbacks *host, VkCommandPool *made),
          (device, info, host, made))
REFUSABLE(CreateComputePipelines,
          (VkDevice, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo *infos,
           const VkAllocationCallbacks *host, VkPipeline *made),
          (device, cache, count, infos, host, made))
REFUSABLE(BeginCommandBuffer, (VkCommandBuffer commands, const VkCommandBufferBeginInfo *info), (commands, info))
REFUSABLE(EndCommandBuffer, (VkCommandBuffer commands), (commands))
REFUSABLE(QueueSubmit, (VkQueue queue, uint32_t count, const VkSubmitInfo *infos, VkFence fence),
          (queue, count, infos, fence))

// Takes this layer's link off the loader's chain.
template <class Chain> static auto take_link(const void *next, VkStructureType type) {
    auto chain = (Chain *)next;
    while (chain->sType != type || chain->function != VK_LAYER_LINK_INFO) chain = (Chain *)chain->pNext;
    auto link = chain->u.pLayerInfo;
    chain->u.pLayerInfo = link->pNext;
    return link;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *host, VkInstance *made) {
    auto link = take_link<VkLayerInstanceCreateInfo>(info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
    next_of_instance = link->pfnNextGetInstanceProcAddr;
    return ((PFN_vkCreateInstance)next_of_instance(nullptr, "vkCreateInstance"))(info, host, made);
}

static VkResult CreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *host, VkDevice *made) {
    auto link = take_link<VkLayerDeviceCreateInfo>(info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
    next_of_device = link->pfnNextGetDeviceProcAddr;
    auto create = (PFN_vkCreateDevice)link->pfnNextGetInstanceProcAddr(nullptr, "vkCreateDevice");
    VkResult result = create(physical, info, host, made);
    device = *made;
    return result;
}

#define OFFER(name) if (!strcmp(wanted, "vk" #name)) return (PFN_vkVoidFunction)name

extern "C" PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *wanted) {
    OFFER(GetDeviceProcAddr);
    OFFER(AllocateMemory);
    OFFER(FreeMemory);
    OFFER(CreateDescriptorPool);
    OFFER(AllocateDescriptorSets);
    OFFER(AllocateCommandBuffers);
    OFFER(CreateCommandPool);
    OFFER(CreateComputePipelines);
    OFFER(BeginCommandBuffer);
    OFFER(EndCommandBuffer);
    OFFER(QueueSubmit);
    return next_of_device(device, wanted);
}

extern "C" PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *wanted) {
    OFFER(GetInstanceProcAddr);
    OFFER(CreateInstance);
    OFFER(CreateDevice);
    return next_of_instance(instance, wanted);
}
