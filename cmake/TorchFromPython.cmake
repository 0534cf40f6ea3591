# Makes the target `torch` from the PyTorch that Python imports. A CUDA wheel's own CMake config
# insists on a CUDA toolkit, which optstate's device-generic code does not need.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python3_EXECUTABLE} -c
          "import torch; print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';')"
  OUTPUT_VARIABLE facts OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT facts TORCH_INSTALL_PREFIX Torch_VERSION new_abi)
string(REGEX MATCH "^([0-9]+)\\.([0-9]+)\\.[0-9]+" Torch_VERSION "${Torch_VERSION}")
set(Torch_VERSION_MAJOR ${CMAKE_MATCH_1})
set(Torch_VERSION_MINOR ${CMAKE_MATCH_2})

# conda keeps the headers in its prefix, and only links to the libraries in the package.
file(REAL_PATH ${TORCH_INSTALL_PREFIX}/lib/libtorch.so library)
cmake_path(GET library PARENT_PATH OPTSTATE_TORCH_LIBRARY_DIR)
cmake_path(REPLACE_FILENAME OPTSTATE_TORCH_LIBRARY_DIR include OUTPUT_VARIABLE headers)
set(TORCH_INCLUDE_DIRS ${headers} ${headers}/torch/csrc/api/include)
list(APPEND CMAKE_INSTALL_RPATH ${OPTSTATE_TORCH_LIBRARY_DIR})

add_library(torch INTERFACE IMPORTED GLOBAL)
target_include_directories(torch INTERFACE ${TORCH_INCLUDE_DIRS})
target_compile_definitions(torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${new_abi})
target_link_directories(torch INTERFACE ${OPTSTATE_TORCH_LIBRARY_DIR})
# The C++ runtime comes first: some wheels export parts of std::filesystem that crash.
target_link_libraries(torch INTERFACE -lstdc++ -ltorch -ltorch_cpu -lc10)
