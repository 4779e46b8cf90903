# find_package(vmpool) defines vmpool::vmpool, the shared library, and vmpool::static.
# This file is in <prefix>/share/cmake/vmpool, and the prefix may be moved.

if(TARGET vmpool::vmpool OR TARGET vmpool::static)
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(Threads)

function(_vmpool_import target kind file)
  get_filename_component(prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  # The libraries' folder is lib, lib64 or lib/<architecture>, as the distribution has it.
  file(GLOB found "${prefix}/lib*/${file}" "${prefix}/lib/*/${file}")
  if(found)
    list(GET found 0 location)
    add_library(${target} ${kind} IMPORTED)
    set_target_properties(${target} PROPERTIES
      IMPORTED_LOCATION "${location}"
      INTERFACE_INCLUDE_DIRECTORIES "${prefix}/include"
      INTERFACE_LINK_LIBRARIES "${ARGN}")
  endif()
endfunction()

_vmpool_import(vmpool::vmpool SHARED libvmpool_c.so)
_vmpool_import(vmpool::static STATIC libvmpool_c.a Threads::Threads ${CMAKE_DL_LIBS} m)

if(NOT TARGET vmpool::vmpool AND NOT TARGET vmpool::static)
  set(vmpool_FOUND FALSE)
  set(vmpool_NOT_FOUND_MESSAGE "libvmpool_c is not under the prefix of ${CMAKE_CURRENT_LIST_FILE}")
endif()
