# Given to kp's build as its toolchain file, the one way in that its setup.py leaves.
# Nearly all of each source file's time goes into parsing vulkan.hpp, so they are compiled as one.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# pybind11 would switch on link-time optimisation, which has only one file to work on and takes one core.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# kp only passes calls on to Vulkan, and at -O3 it takes twice as long to build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG" CACHE STRING "")
