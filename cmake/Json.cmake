# nlohmann/json: from the Python package of that name, which the build installs, or the system's.
if(Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('nlohmann_json').submodule_search_locations[0])"
    OUTPUT_VARIABLE json_package
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(json_package)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED GLOBAL)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${json_package}/include")
  # Burnish's headers need only the forward declarations, which are installed beside them.
  install(FILES "${json_package}/include/nlohmann/json_fwd.hpp" DESTINATION include/nlohmann)
  install(FILES "${json_package}/include/nlohmann/detail/abi_macros.hpp" DESTINATION include/nlohmann/detail)
else()
  find_package(nlohmann_json 3.11 REQUIRED)
endif()
