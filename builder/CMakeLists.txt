# The pip build. Sources, architectures and the compiler come from configure.py, which reads
# build.toml.
cmake_minimum_required(VERSION 3.26)
project(qwen3_kernels LANGUAGES CXX)

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH ROOT)
set(QK_VARIANTS "${ROOT}/build" CACHE PATH "Where the variant for get_kernel is laid out")

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m builder.configure "${CMAKE_BINARY_DIR}"
  WORKING_DIRECTORY "${ROOT}"
  COMMAND_ERROR_IS_FATAL ANY)
include("${CMAKE_BINARY_DIR}/plan.cmake")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${QK_INPUTS})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_SKIP_RPATH ON)  # `import torch` has loaded its libraries by then

if(QK_NVCC)
  set(CMAKE_CUDA_COMPILER "${QK_NVCC}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  # CMake's own guess at this folder ends at the first space in its path.
  find_package(CUDAToolkit REQUIRED)
  link_directories("${CUDAToolkit_LIBRARY_DIR}")
  add_compile_definitions(CUDA_KERNEL USE_CUDA ${QK_OMITTED})
endif()
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffile-prefix-map=${ROOT}=.;-ffile-prefix-map=${QK_TORCH}=torch>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")

foreach(section IN LISTS QK_SECTIONS)
  add_library(${section} OBJECT ${QK_${section}_SOURCES})
  target_include_directories(${section} PRIVATE ${QK_${section}_INCLUDES})
  if(QK_${section}_ARCHS)
    set_target_properties(${section} PROPERTIES CUDA_ARCHITECTURES "${QK_${section}_ARCHS}")
  endif()
endforeach()
target_include_directories(binding PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(binding SYSTEM PRIVATE "${QK_TORCH}/include" ${Python_INCLUDE_DIRS})
target_compile_definitions(binding PRIVATE TORCH_TARGET_VERSION=${QK_TORCH_ABI} Py_LIMITED_API=0x03090000)
set_source_files_properties("${ROOT}/torch-ext/torch_binding.cpp"
  PROPERTIES COMPILE_DEFINITIONS TORCH_EXTENSION_NAME=${QK_NAME})

add_library(library MODULE)
set_target_properties(library PROPERTIES PREFIX "" OUTPUT_NAME ${QK_NAME} SUFFIX .abi3.so)
target_link_directories(library PRIVATE "${QK_TORCH}/lib")
target_link_libraries(library PRIVATE ${QK_SECTIONS} -Wl,--push-state,--no-as-needed torch torch_cpu -Wl,--pop-state)
# Not stripped further: `kernel-builder check-abi` reads the symbol table, and passes a library that
# has none. The local symbols must go, as some hold the names of nvcc's temporary files.
target_link_options(library PRIVATE -Wl,--discard-all,--strip-debug -Wl,--exclude-libs,ALL)

add_custom_target(variant ALL
  COMMAND "${Python_EXECUTABLE}" -m builder.variant "$<TARGET_FILE:library>"
          "${CMAKE_BINARY_DIR}/metadata.json" "${QK_VARIANTS}/${QK_VARIANT}"
  WORKING_DIRECTORY "${ROOT}"
  VERBATIM)
install(DIRECTORY "${QK_VARIANTS}/${QK_VARIANT}/" DESTINATION ${QK_PACKAGE}
  PATTERN metadata.json EXCLUDE PATTERN ${QK_PACKAGE} EXCLUDE)  # the alias, which only the Hub needs
# Without the variant's digest, which lists the alias. pip keeps hashes of its own.
install(FILES "${CMAKE_BINARY_DIR}/metadata.json" DESTINATION ${QK_PACKAGE})
