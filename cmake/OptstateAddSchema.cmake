# optstate_add_schema(<target> SCHEMAS <file.fbs>... [INCLUDE_DIRECTORIES <dir>...])
#
# Makes <target>, a library to link against. Each name.fbs gives #include "name.hpp", which is
# regenerated when the schema, a schema that it includes, or the generator changes.
function(optstate_add_schema target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SCHEMAS;INCLUDE_DIRECTORIES")
  if(NOT arg_SCHEMAS OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "usage: optstate_add_schema(<target> SCHEMAS <file.fbs>... [INCLUDE_DIRECTORIES <dir>...])")
  endif()
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${target}.generated)
  _optstate_generate(headers "${output}" "${arg_SCHEMAS}" "${arg_INCLUDE_DIRECTORIES}")
  add_library(${target} INTERFACE ${headers})
  target_include_directories(${target} INTERFACE "$<BUILD_INTERFACE:${output}>")
  target_link_libraries(${target} INTERFACE optstate::optstate)
  set_property(GLOBAL APPEND PROPERTY OPTSTATE_SCHEMA_TARGETS ${target})
endfunction()

function(_optstate_generate headers_variable output schemas include_directories)
  set(flags "")
  foreach(directory IN LISTS include_directories)
    cmake_path(ABSOLUTE_PATH directory)
    list(APPEND flags -I "${directory}")
  endforeach()
  set(headers "")
  foreach(schema IN LISTS schemas)
    cmake_path(ABSOLUTE_PATH schema)
    cmake_path(GET schema STEM LAST_ONLY stem)
    set(header "${output}/${stem}.hpp")
    if(header IN_LIST headers)
      message(FATAL_ERROR "optstate_add_schema: two schemas would both generate ${stem}.hpp")
    endif()
    add_custom_command(
      OUTPUT "${header}"
      COMMAND optstate::optstatec "${schema}" -o "${output}" --depfile "${header}.d" ${flags}
      DEPENDS "${schema}" optstate::optstatec
      DEPFILE "${header}.d"
      COMMENT "Generating ${stem}.hpp"
      VERBATIM)
    list(APPEND headers "${header}")
  endforeach()
  set(${headers_variable} "${headers}" PARENT_SCOPE)
endfunction()
