# tilewise_embed_headers(<target> TEMPLATE <file.cpp.in> ROOT <folder> HEADERS <path under ROOT>...)
#
# Adds to <target> a copy of the template in which @ENTRIES@ is a list of {"path"sv, "text"sv}.
# The copy is made at build time, by running this file as a script, whenever a header changes.

if(CMAKE_SCRIPT_MODE_FILE)
  cmake_policy(VERSION 3.25)
  set(ENTRIES "")
  foreach(header IN LISTS HEADERS)
    file(READ ${ROOT}/${header} text)
    string(APPEND ENTRIES "{\"${header}\"sv, R\"embedded(${text})embedded\"sv},\n")
  endforeach()
  file(READ ${TEMPLATE} template)
  string(REPLACE "@ENTRIES@" "${ENTRIES}" source "${template}")
  file(WRITE ${OUTPUT} "${source}")
  return()
endif()

function(tilewise_embed_headers target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TEMPLATE;ROOT" HEADERS)
  cmake_path(ABSOLUTE_PATH arg_TEMPLATE)
  cmake_path(GET arg_TEMPLATE STEM name)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  list(TRANSFORM arg_HEADERS PREPEND ${arg_ROOT}/ OUTPUT_VARIABLE paths)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DTEMPLATE=${arg_TEMPLATE} -DROOT=${arg_ROOT} -DOUTPUT=${output}
            "-DHEADERS=${arg_HEADERS}" -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    DEPENDS ${paths} ${arg_TEMPLATE} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    COMMENT "Embedding ${name}"
    VERBATIM)
  # A rule is visible only to targets of its own folder.
  add_custom_target(${target}_${name} DEPENDS ${output})
  add_dependencies(${target} ${target}_${name})
  target_sources(${target} PRIVATE ${output})
endfunction()
