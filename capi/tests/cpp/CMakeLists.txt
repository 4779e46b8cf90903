# A project that uses an installed vmpool. .ci/cpp copies it out of the checkout, and adds the
# manual's examples and the imitation driver. VERSION is the crate's, and WHEELS has CUDA's headers.
cmake_minimum_required(VERSION 3.20)
project(vmpool_tests CXX)
enable_testing()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wconversion -pedantic -Werror)
# Warnings in the installed headers count too.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)

foreach(unsuitable 0.999 999 0.0...<${VERSION})
  find_package(vmpool ${unsuitable} QUIET)
  if(vmpool_FOUND)
    message(FATAL_ERROR "vmpool ${VERSION} was taken for ${unsuitable}")
  endif()
endforeach()
find_package(vmpool ${VERSION} EXACT REQUIRED)

add_library(containers OBJECT containers.cpp)
target_link_libraries(containers PRIVATE vmpool::vmpool)
target_compile_definitions(containers PRIVATE VERSION="${VERSION}")
foreach(library vmpool static)
  add_executable(containers_${library} $<TARGET_OBJECTS:containers>)
  target_link_libraries(containers_${library} PRIVATE vmpool::${library})
  add_test(NAME containers_${library} COMMAND containers_${library})
endforeach()

add_executable(resource resource.cpp)
target_include_directories(resource SYSTEM PRIVATE ${WHEELS}/librmm/include/rapids ${WHEELS}/nvidia/cu13/include)
target_link_directories(resource PRIVATE driver)
target_link_libraries(resource PRIVATE vmpool::vmpool -l:libcuda.so.1)
add_test(NAME resource COMMAND resource)

add_subdirectory(manual)
add_test(NAME manual COMMAND app)
set_tests_properties(manual PROPERTIES PASS_REGULAR_EXPRESSION "^1000001 tokens, and the last is 42\n$")
set_tests_properties(resource manual PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_SOURCE_DIR}/driver)
