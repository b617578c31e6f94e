# The extension once more, for the Python of another machine: see tools/offline_kit.py. Nothing else
# depends on Python's version, so the library's objects serve both.
set(BURNISH_OTHER_PYTHON_HEADERS "" CACHE PATH "The folder with another Python's Python.h")
if(BURNISH_OTHER_PYTHON_HEADERS)
  add_library(other_engine MODULE EXCLUDE_FROM_ALL ${binding_sources})
  target_include_directories(other_engine SYSTEM PRIVATE "${BURNISH_OTHER_PYTHON_HEADERS}")
  burnish_set_up_extension(other_engine)
endif()
