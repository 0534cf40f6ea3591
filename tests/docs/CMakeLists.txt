file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*.md ${PROJECT_SOURCE_DIR}/docs/*/*.md)
add_custom_command(
  OUTPUT blocks.cpp
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/extract.py blocks.cpp
  DEPENDS extract.py ${pages}
  VERBATIM)
add_library(manual_blocks OBJECT blocks.cpp)
target_include_directories(manual_blocks PRIVATE ..)
target_link_libraries(manual_blocks PRIVATE optstate)
target_compile_options(manual_blocks PRIVATE -O0)
share_torch_header(manual_blocks)
