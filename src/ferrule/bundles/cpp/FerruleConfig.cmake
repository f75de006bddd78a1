# The package of a lazy host: link ferrule::lazy. Set Python3_EXECUTABLE to the Python that has ferrule.
include("${CMAKE_CURRENT_LIST_DIR}/runtime.cmake")
if(NOT TARGET ferrule_lazy)
  find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Embed)
  add_library(ferrule_lazy STATIC "${CMAKE_CURRENT_LIST_DIR}/src/lazy.cpp")
  target_include_directories(ferrule_lazy PUBLIC "${CMAKE_CURRENT_LIST_DIR}/include")
  target_compile_definitions(ferrule_lazy PRIVATE "FERRULE_PYTHON=\"${Python3_EXECUTABLE}\"")
  target_link_libraries(ferrule_lazy PUBLIC ferrule::runtime Python3::Python)
  # Where libpython is static, extension modules find its symbols in the program.
  target_link_options(ferrule_lazy INTERFACE -rdynamic)
  set_target_properties(ferrule_lazy PROPERTIES POSITION_INDEPENDENT_CODE ON)
  add_library(ferrule::lazy ALIAS ferrule_lazy)
endif()
