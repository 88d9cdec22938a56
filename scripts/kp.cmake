# Given to kp's build as its toolchain file, the one way in that its setup.py leaves.
# Nearly all of each source file's time goes into parsing vulkan.hpp, so they are compiled as one.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# pybind11 would switch on link-time optimisation, which has only one file to work on and takes one core.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# kp only passes calls on to Vulkan, and at -O3 it takes twice as long to build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG" CACHE STRING "")

# Once kp has defined its Python module, that is made from kp_addition.cpp, which includes kp's own source.
set(VKFUSE_ADDITION "${CMAKE_CURRENT_LIST_DIR}/kp_addition.cpp")
function(vkfuse_add_to_kp)
    if(NOT TARGET kp) # CMake's trial builds read this file too
        return()
    endif()
    file(SHA256 "${VKFUSE_ADDITION}" digest)
    file(READ "${VKFUSE_ADDITION}" source)
    string(REGEX MATCHALL "\n(IN_FRONT_OF|CREATING)\\(vk[A-Za-z]+" wrapped "${source}")
    list(TRANSFORM wrapped REPLACE ".*\\(" "LINKER:--wrap=")
    set_property(TARGET kp PROPERTY SOURCES "${VKFUSE_ADDITION}")
    target_include_directories(kp PRIVATE "${CMAKE_SOURCE_DIR}")
    target_compile_definitions(kp PRIVATE "SOURCE_SHA256=\"${digest}\"")
    target_compile_options(kp PRIVATE -Wno-error) # or a newer compiler's warning would end the build
    target_link_options(kp PRIVATE ${wrapped})
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL vkfuse_add_to_kp)
