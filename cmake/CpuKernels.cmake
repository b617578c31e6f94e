# The same kernel sources are built once for each instruction set, and one is picked at run time.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/burnish/kernels/cpu/isa/*.cpp)

function(burnish_add_kernels isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_include_directories(kernels_${isa} PRIVATE "${BURNISH_INCLUDE}")
  target_compile_definitions(kernels_${isa} PRIVATE BURNISH_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE $<$<CONFIG:Release>:-O2> ${ARGN} -ffp-contract=fast -fno-math-errno -Wno-psabi)
  set_target_properties(kernels_${isa} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_sources(burnish PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

burnish_add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 takes the "undefined" vectors of its own intrinsics for an error.
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  burnish_add_kernels(avx2 ${avx2})
  burnish_add_kernels(avx512 ${avx512})
  burnish_add_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()
