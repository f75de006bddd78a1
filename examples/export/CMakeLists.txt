cmake_minimum_required(VERSION 3.18)
project(export_example CXX)

if(kernels_DIR)  # the bundle's folder
  find_package(kernels CONFIG REQUIRED)
  add_executable(app app.cpp)
  target_link_libraries(app PRIVATE kernels::kernels)
endif()

if(Ferrule_DIR)  # what `ferrule export --cmake-dir` prints
  find_package(Ferrule CONFIG REQUIRED)
  add_executable(lazy lazy.cpp)
  target_link_libraries(lazy PRIVATE ferrule::lazy)
  target_compile_definitions(lazy PRIVATE "KERNELS_FOLDER=\"${CMAKE_CURRENT_SOURCE_DIR}\"")
endif()
