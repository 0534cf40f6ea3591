include(${CMAKE_CURRENT_LIST_DIR}/FindOrFetch.cmake)
find_package(Threads REQUIRED)
find_package(Iconv REQUIRED)
set(missing_names "")
set(missing_apt "")
set(missing_conda "")

find_or_fetch(flatbuffers HEADER flatbuffers/idl.h LIBRARY flatbuffers PROGRAM flatc
  APT libflatbuffers-dev flatbuffers-compiler CONDA flatbuffers
  REPOSITORY https://github.com/google/flatbuffers INCLUDE include
  COMMIT 7e163021e59cca4f8e1e35a7c828b5c6b7915953)  # 25.12.19
find_or_fetch(libdeflate HEADER libdeflate.h LIBRARY deflate APT libdeflate-dev CONDA libdeflate
  REPOSITORY https://github.com/ebiggers/libdeflate
  COMMIT c8c56a20f8f621e6a966b716b31f1dedab6a41e3)  # 1.25
find_or_fetch(zlib HEADER zlib.h LIBRARY z APT zlib1g-dev CONDA zlib
  REPOSITORY https://github.com/madler/zlib
  COMMIT 51b7f2abdade71cd9bb0e7a373ef2610ec6f9daf)  # 1.3.1
find_or_fetch(zstd HEADER zstd.h LIBRARY zstd APT libzstd-dev CONDA zstd
  REPOSITORY https://github.com/facebook/zstd INCLUDE lib
  COMMIT f8745da6ff1ad1e7bab384bd1f9d742439278e99)  # 1.5.7
find_or_fetch(xxhash HEADER xxhash.h APT libxxhash-dev CONDA xxhash
  REPOSITORY https://github.com/Cyan4973/xxHash
  COMMIT bbb27a5efb85b92a0486cf361a8635715a53f6ba)  # 0.8.2
find_or_fetch(json HEADER nlohmann/json.hpp APT nlohmann-json3-dev CONDA nlohmann_json
  REPOSITORY https://github.com/nlohmann/json INCLUDE include
  COMMIT 9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03)  # 3.11.3
find_or_fetch(cli11 HEADER CLI/CLI.hpp APT libcli11-dev CONDA cli11
  REPOSITORY https://github.com/CLIUtils/CLI11 INCLUDE include
  COMMIT cbd58a3696887b34c70949aef21a71735a0c2ad5)  # 2.7.2
find_or_fetch(fmt HEADER fmt/format.h APT libfmt-dev CONDA fmt
  REPOSITORY https://github.com/fmtlib/fmt INCLUDE include
  COMMIT 407c905e45ad75fc29bf0f9bb7c5c2fd3475976f)  # 12.1.0
find_or_fetch(hana HEADER boost/hana/tuple.hpp APT libboost-dev CONDA libboost-headers
  REPOSITORY https://github.com/boostorg/hana INCLUDE include
  COMMIT 275ee334d4c406643e9f560c40f9b73638cd9c7e)  # Boost 1.88
# Only a program that saves a plain struct needs this header, which came with Boost 1.84.
find_or_fetch(pfr OPTIONAL HEADER boost/pfr/core_name.hpp APT libboost-dev CONDA libboost-headers
  REPOSITORY https://github.com/boostorg/pfr INCLUDE include
  COMMIT 7aa41ed4f5aaa7e52570030e7b28f28cede4f9c1)  # Boost 1.90
# Without it, C++ and the command draw no progress bars. Debian does not have it.
find_or_fetch(indicators OPTIONAL HEADER indicators/progress_bar.hpp APT indicators CONDA indicators
  REPOSITORY https://github.com/p-ranav/indicators INCLUDE include
  COMMIT 26d39ad8fb438f5f50fb16427f554045d8431030)  # 2.3

set(problems "")
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/torch_versions.txt oldest_torch LIMIT_COUNT 1)
if(NOT TARGET torch)
  string(APPEND problems "PyTorch. Run `pip install torch`, or add an unpacked libtorch to CMAKE_PREFIX_PATH.\n")
elseif(Torch_VERSION VERSION_LESS oldest_torch)
  string(APPEND problems "libtorch ${oldest_torch} or later. The one that was found is ${Torch_VERSION}.\n")
endif()
if(OPTSTATE_PYTHON)
  find_package(Python3 3.11 QUIET COMPONENTS Interpreter Development.Module)
  if(NOT Python3_FOUND)
    list(APPEND missing_names "the headers of Python 3.11 or later")
    list(APPEND missing_apt python3-dev)
    list(APPEND missing_conda python)
  endif()
endif()
if(missing_names)
  list(JOIN missing_names ", " missing_names)
  list(JOIN missing_apt " " missing_apt)
  list(JOIN missing_conda " " missing_conda)
  string(APPEND problems "${missing_names}. Let optstate fetch them (OPTSTATE_FETCH, git and a network), or run one of:\n"
                         "  apt-get install ${missing_apt}\n  conda install -c conda-forge ${missing_conda}\n")
endif()
if(problems)
  message(FATAL_ERROR "optstate needs:\n${problems}")
endif()

target_compile_definitions(optstate_fmt INTERFACE FMT_HEADER_ONLY)

# optstate calls little of these, so it builds only that.
function(build_fetched name)
  if(${name}_SOURCE)
    list(TRANSFORM ARGN PREPEND "${${name}_SOURCE}/")
    add_library(optstate_fetched_${name} STATIC ${ARGN})
    set_target_properties(optstate_fetched_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
    target_include_directories(optstate_fetched_${name} PRIVATE "${${name}_SOURCE}")
    target_compile_options(optstate_fetched_${name} PRIVATE -O2 -w)
    target_link_libraries(optstate_${name} INTERFACE optstate_fetched_${name})
  endif()
endfunction()
build_fetched(libdeflate lib/crc32.c lib/utils.c lib/arm/cpu_features.c lib/x86/cpu_features.c)
build_fetched(zlib adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c)
if(zstd_SOURCE)
  file(GLOB zstd_files RELATIVE "${zstd_SOURCE}" "${zstd_SOURCE}/lib/common/*.c" "${zstd_SOURCE}/lib/*compress/*.[cS]")
  set_source_files_properties("${zstd_SOURCE}/lib/decompress/huf_decompress_amd64.S"
                              PROPERTIES LANGUAGE C COMPILE_OPTIONS -xassembler-with-cpp)
  build_fetched(zstd ${zstd_files})
endif()

set(flatc "${OPTSTATE_FLATBUFFERS_PROGRAM}")
function(add_fetched_flatbuffers)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_UNITY_BUILD OFF)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  foreach(option BUILD_TESTS BUILD_FLATHASH INSTALL)
    set(FLATBUFFERS_${option} OFF)
  endforeach()
  add_subdirectory("${flatbuffers_SOURCE}" fetched/flatbuffers-build EXCLUDE_FROM_ALL)
  foreach(target flatc flatbuffers)
    target_compile_options(${target} PRIVATE -O0 -w)  # They run for milliseconds.
  endforeach()
  target_link_libraries(optstate_flatbuffers INTERFACE flatbuffers)
  set(flatc flatc PARENT_SCOPE)
endfunction()
if(flatbuffers_SOURCE)
  add_fetched_flatbuffers()
endif()
