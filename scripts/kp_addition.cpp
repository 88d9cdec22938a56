// vkfuse's addition to kp, compiled in place of kp's main.cpp: the module `kp.vkfuse`.
//
// kp enables no device feature, checks no result, holds the GIL and hands out no Vulkan handle. So the linker puts the
// functions below in front of its Vulkan calls. They change nothing, except within `kp.vkfuse.amended`.
#include <pybind11/pybind11.h>

#pragma push_macro("PYBIND11_MODULE")
#undef PYBIND11_MODULE
#define PYBIND11_MODULE(name, module) static void define_kp(pybind11::module_ &module)
#include <python/src/main.cpp>
#pragma pop_macro("PYBIND11_MODULE")

// Handles and pointers pass through Python as integers.
struct Amendments {
    uintptr_t instance = 0, device_next = 0, device_features = 0;
    // kp's own count of bytes would wrap at 4 GiB.
    uint64_t buffer_nbytes = 0;
    uint32_t buffer_usage = 0;
    uintptr_t buffer_next = 0, import_info = 0;
    // Sets of memory types, as bits. The first of each that can hold the buffer is tried.
    std::vector<uint32_t> memory_choices;
    uint64_t pipeline_cache = 0;
    uintptr_t stage_next = 0;
    uint32_t stage_flags = 0;
};

struct Job {
    const Amendments &wanted;
    VkResult result;
    std::map<std::string, uint64_t> handles;
    uint32_t usable_types;
};

static thread_local Job *job;
static VkInstance borrowed_instance;

// kp cannot recover from a failure. So it is told of none, and gets null handles from the first one on.
template <class Call> static VkResult checked(Call call) {
    if (job->result == VK_SUCCESS) {
        py::gil_scoped_release others_may_run;
        job->result = call();
    }
    return VK_SUCCESS;
}

template <class Handle, class Call> static VkResult make(const char *kind, Handle *made, Call call) {
    checked(call);
    if (job->result != VK_SUCCESS) *made = VK_NULL_HANDLE;
    job->handles[kind] = (uint64_t)*made;
    return VK_SUCCESS;
}

// kp.cmake finds the names of the functions on the lines that begin with these two macros.
#define IN_FRONT_OF(name) \
    extern "C" std::remove_pointer_t<PFN_##name> __real_##name; \
    extern "C" auto __wrap_##name

// The statements after `kind` may change `info`.
#define CREATING(name, Parent, kind, ...) \
    IN_FRONT_OF(name)(Parent parent, const Vk##kind##CreateInfo *given, Host host, Vk##kind *made) { \
        if (!job) return __real_##name(parent, given, host, made); \
        auto info = *given; \
        __VA_ARGS__; \
        return make(#kind, made, [&] { return __real_##name(parent, &info, host, made); }); \
    }

using Host = const VkAllocationCallbacks *;

// A second instance would cost as long again to start, and might list the devices in another order.
IN_FRONT_OF(vkCreateInstance)(const VkInstanceCreateInfo *info, Host host, VkInstance *made) {
    if (!job) return __real_vkCreateInstance(info, host, made);
    *made = borrowed_instance = (VkInstance)job->wanted.instance;
    return VK_SUCCESS;
}

IN_FRONT_OF(vkDestroyInstance)(VkInstance instance, Host host) {
    if (instance != borrowed_instance) __real_vkDestroyInstance(instance, host);
}

CREATING(vkCreateDevice, VkPhysicalDevice, Device, info.pNext = (void *)job->wanted.device_next,
         info.pEnabledFeatures = (VkPhysicalDeviceFeatures *)job->wanted.device_features)

IN_FRONT_OF(vkGetDeviceQueue)(VkDevice device, uint32_t family, uint32_t index, VkQueue *queue) {
    if (device) __real_vkGetDeviceQueue(device, family, index, queue);
}

CREATING(vkCreateBuffer, VkDevice, Buffer, info.pNext = (void *)job->wanted.buffer_next,
         info.size = job->wanted.buffer_nbytes, info.usage = job->wanted.buffer_usage)

IN_FRONT_OF(vkGetBufferMemoryRequirements)(VkDevice device, VkBuffer buffer, VkMemoryRequirements *needs) {
    if (buffer) __real_vkGetBufferMemoryRequirements(device, buffer, needs);
    if (!job) return;
    bool is_too_short = job->wanted.import_info && needs->size > job->wanted.buffer_nbytes;
    job->usable_types = is_too_short ? 0 : needs->memoryTypeBits;
    needs->memoryTypeBits = ~0u;  // or kp might find no type to its own liking
}

IN_FRONT_OF(vkAllocateMemory)(VkDevice device, const VkMemoryAllocateInfo *given, Host host, VkDeviceMemory *made) {
    if (!job) return __real_vkAllocateMemory(device, given, host, made);
    return make("DeviceMemory", made, [&] {
        auto info = *given;
        info.pNext = (void *)job->wanted.import_info;
        for (uint32_t choice : job->wanted.memory_choices) {
            if (!(choice & job->usable_types)) continue;
            info.memoryTypeIndex = __builtin_ctz(choice & job->usable_types);
            if (__real_vkAllocateMemory(device, &info, host, made) == VK_SUCCESS) return VK_SUCCESS;
        }
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    });
}

IN_FRONT_OF(vkBindBufferMemory)(VkDevice device, VkBuffer buffer, VkDeviceMemory memory, VkDeviceSize start) {
    auto call = [&] { return __real_vkBindBufferMemory(device, buffer, memory, start); };
    return job ? checked(call) : call();
}

CREATING(vkCreateDescriptorPool, VkDevice, DescriptorPool, )
CREATING(vkCreateDescriptorSetLayout, VkDevice, DescriptorSetLayout, )
CREATING(vkCreateShaderModule, VkDevice, ShaderModule, )
CREATING(vkCreatePipelineLayout, VkDevice, PipelineLayout, )
CREATING(vkCreatePipelineCache, VkDevice, PipelineCache, )

IN_FRONT_OF(vkAllocateDescriptorSets)(VkDevice device, const VkDescriptorSetAllocateInfo *info, VkDescriptorSet *made) {
    auto call = [&] { return __real_vkAllocateDescriptorSets(device, info, made); };
    return job ? make("DescriptorSet", made, call) : call();
}

IN_FRONT_OF(vkUpdateDescriptorSets)(VkDevice device, uint32_t count, const VkWriteDescriptorSet *writes,
                                    uint32_t copy_count, const VkCopyDescriptorSet *copies) {
    if (!job || job->result == VK_SUCCESS) __real_vkUpdateDescriptorSets(device, count, writes, copy_count, copies);
}

IN_FRONT_OF(vkCreateComputePipelines)(VkDevice device, VkPipelineCache cache, uint32_t count,
                                      const VkComputePipelineCreateInfo *given, Host host, VkPipeline *made) {
    if (!job) return __real_vkCreateComputePipelines(device, cache, count, given, host, made);
    auto info = *given;
    info.stage.pNext = (void *)job->wanted.stage_next;
    info.stage.flags = job->wanted.stage_flags;
    cache = (VkPipelineCache)job->wanted.pipeline_cache;
    return make("Pipeline", made, [&] { return __real_vkCreateComputePipelines(device, cache, 1, &info, host, made); });
}

CREATING(vkCreateCommandPool, VkDevice, CommandPool, info.flags |= VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT)

IN_FRONT_OF(vkAllocateCommandBuffers)(VkDevice device, const VkCommandBufferAllocateInfo *info, VkCommandBuffer *made) {
    auto call = [&] { return __real_vkAllocateCommandBuffers(device, info, made); };
    return job ? make("CommandBuffer", made, call) : call();
}

IN_FRONT_OF(vkFreeCommandBuffers)(VkDevice device, VkCommandPool pool, uint32_t count, const VkCommandBuffer *each) {
    if (pool) __real_vkFreeCommandBuffers(device, pool, count, each);
}

static py::tuple amended(const py::function &function, const Amendments &wanted) {
    Job own{wanted, VK_SUCCESS, {}, 0};
    std::shared_ptr<void> until_it_returns(job = &own, [](void *) { job = nullptr; });
    py::object made = function();
    return py::make_tuple(made, int(own.result), own.handles);
}

PYBIND11_MODULE(kp, module) {
    define_kp(module);
    auto addition = module.def_submodule("vkfuse", "vkfuse's addition to kp.");
    // Raise it with any change that its Python side has to follow.
    addition.attr("INTERFACE") = 1;
    addition.attr("SOURCE_SHA256") = SOURCE_SHA256;
#define FIELD(name) .def_readwrite(#name, &Amendments::name)
    py::class_<Amendments>(addition, "Amendments").def(py::init())
        FIELD(instance) FIELD(device_next) FIELD(device_features)
        FIELD(buffer_nbytes) FIELD(buffer_usage) FIELD(buffer_next) FIELD(import_info) FIELD(memory_choices)
        FIELD(pipeline_cache) FIELD(stage_next) FIELD(stage_flags);
    addition.def("amended", &amended,
                 "Calls a function that makes a manager, a storage tensor, an algorithm or a sequence. Returns that, the "
                 "first VkResult that was no success or else 0, and the handles by their kinds, such as 'Buffer'.");
    addition.def("forget_destroyed", [](kp::Manager &manager) { manager.clear(); });
}
