# A stand-in for NVIDIA's library, built against NVIDIA's own header from the wheel nvidia-nvml-dev.
find_path(BURNISH_NVML_INCLUDE nvml.h PATHS "${BURNISH_TORCH_DIR}/../nvidia/cu13/include" NO_DEFAULT_PATH)
if(BURNISH_NVML_INCLUDE)
  add_library(fake_nvml SHARED EXCLUDE_FROM_ALL nvml.cpp)
  target_include_directories(fake_nvml PRIVATE "${BURNISH_INCLUDE}")
  target_include_directories(fake_nvml SYSTEM PRIVATE "${BURNISH_NVML_INCLUDE}")
  target_compile_options(fake_nvml PRIVATE -Wno-deprecated-declarations)
  set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1
                                             LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/fake_nvml")
  add_dependencies(burnish_tests fake_nvml)
endif()
