# Builds libmoefuse.so, which holds no Python. Its sources and flags are those of python/moefuse/_build/recipe.py.
cmake_minimum_required(VERSION 3.22)
project(moefuse LANGUAGES CXX)

set(Python_FIND_STRATEGY LOCATION)  # the active environment's, which is the one with PyTorch
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

# Configure again when a source file comes or goes, or the recipe changes.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS python/moefuse/_build/recipe.py)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -B -m _build.cmake "${PROJECT_SOURCE_DIR}/csrc" "${PROJECT_BINARY_DIR}/recipe.cmake"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/python/moefuse"
  COMMAND_ERROR_IS_FATAL ANY)
include("${PROJECT_BINARY_DIR}/recipe.cmake")
if(DEFINED ENV{MAX_JOBS} AND NOT CMAKE_GENERATOR MATCHES "Ninja")
  message(STATUS "moefuse: MAX_JOBS needs -G Ninja. With this generator, pass -j $ENV{MAX_JOBS} to cmake --build")
endif()

# Loading the library registers its operators. A program names none of its symbols, so the linker must not drop it.
target_link_options(moefuse INTERFACE "LINKER:--no-as-needed")
target_include_directories(moefuse SYSTEM INTERFACE "${MOEFUSE_TORCH_DIR}/include")
target_link_libraries(moefuse INTERFACE "${MOEFUSE_TORCH_DIR}/lib/libtorch_cpu.so")
if(EXISTS "${MOEFUSE_TORCH_DIR}/lib/libtorch_cuda.so")
  target_link_libraries(moefuse INTERFACE "${MOEFUSE_TORCH_DIR}/lib/libtorch_cuda.so")
endif()
target_compile_features(moefuse INTERFACE cxx_std_17)

if(PROJECT_IS_TOP_LEVEL)
  foreach(example experts grouped_mm)
    add_executable(${example}_example examples/${example}.cpp)
    target_link_libraries(${example}_example PRIVATE moefuse)
  endforeach()
endif()
