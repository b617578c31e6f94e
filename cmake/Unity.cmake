# Unity build: most of a file's compile time goes on libtorch's headers, so a folder's files are
# compiled ten at a time. Their private names must therefore differ.
function(burnish_unity_build target)
  get_target_property(files ${target} SOURCES)
  list(FILTER files INCLUDE REGEX "\\.cpp$")
  foreach(file IN LISTS files)
    get_filename_component(folder "${file}" DIRECTORY)
    file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${folder}")
    # The folders of model families are too small to be worth a group each.
    string(REGEX REPLACE "/families/.*" "/families" folder "${folder}")
    string(REPLACE "src/burnish/" "" folder "${folder}")
    string(MAKE_C_IDENTIFIER "${folder}" folder)
    math(EXPR seen_${folder} "0${seen_${folder}} + 1")
    math(EXPR group "(${seen_${folder}} - 1) / 10")
    set_source_files_properties("${file}" PROPERTIES UNITY_GROUP "${folder}_${group}")
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
