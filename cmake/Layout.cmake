# Where the parts that depend on PyTorch's version are installed, and how they find their libraries.
#
# A wheel's prefix is the package's folder. It has those parts in one folder for each version, so
# the union of several wheels' files is a wheel too.
set(torch_build lib/torch${Torch_VERSION_MAJOR}.${Torch_VERSION_MINOR})
set(cli_directory ${CMAKE_INSTALL_BINDIR})
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR ${torch_build})
  set(cli_directory ${torch_build})
endif()

if(OPTSTATE_SELF_CONTAINED)
  set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH OFF)
endif()
if(SKBUILD)  # The package lies beside PyTorch's, wherever that is installed.
  list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/../../../torch/lib")
endif()
