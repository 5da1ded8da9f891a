# A user's project, which finds an install and links each of its libraries.
cmake_minimum_required(VERSION 3.13)
project(user C)

find_package(rdma-heap 99 QUIET)
if(rdma-heap_FOUND)
  message(FATAL_ERROR "rdma-heap ${rdma-heap_VERSION} was taken for version 99")
endif()
find_package(rdma-heap REQUIRED)
find_package(rdma-heap ${rdma-heap_VERSION} EXACT REQUIRED)

foreach(library rdma-heap mpi malloc)
  add_executable(with-${library} user.c)
  target_link_libraries(with-${library} PRIVATE rdma-heap::${library})
endforeach()

# This one names no symbol of ours, and is linked as Ubuntu links.
add_executable(unaware unaware.c)
target_link_options(unaware PRIVATE LINKER:--as-needed)
target_link_libraries(unaware PRIVATE rdma-heap::malloc)
