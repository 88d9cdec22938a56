// What every kernel starts with. Binding 0 holds the parameters of all dispatches in a submission, so that recorded
// work replays with other arrays, sizes and scalars. A dispatch's own words are:
//   its first and its end workgroup; the byte offset of each array in its slab; then what the kernel adds.
#version $version
#extension GL_EXT_shader_integer_mix : require
#extension GL_EXT_control_flow_attributes : require
$features
#ifdef HAS_INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif
#ifdef HAS_FLOAT16
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#ifdef HAS_COOPERATIVE_MATRIX
#pragma use_vulkan_memory_model
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_vote : require
#endif
#ifdef HAS_COOPERATIVE_MATRIX2
#extension GL_NV_cooperative_matrix2 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_16bit_storage : require
#endif
#ifdef HAS_SUBGROUPS
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const bool FUSED_FMA = false;
const uint THREADS = gl_WorkGroupSize.x;

layout(push_constant) uniform Push { uint parameters_at; uint parameter_count; };
layout(binding = 0) readonly restrict buffer Parameters { uint parameters[]; };

// Each layer of the grid is a dispatch of its own, with its own parameters.
#define parameter(index) parameters[parameters_at + gl_WorkGroupID.z * parameter_count + (index)]
// Two zeros that are known only at run time, for hiding a value from the compiler: neither number reaches 2^31.
#define HIDDEN_ZERO (parameters_at >> 31)
#define OTHER_HIDDEN_ZERO (parameter_count >> 31)
#define array_start(binding) parameter(2u + (binding))

// Grids are rounded up, folded into two axes and cut into pieces. This gives back the plain number.
uint group_number() { return parameter(0u) + gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }
bool is_spare_group() { return group_number() >= parameter(1u); }
