find_package(Torch REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(libdeflate CONFIG REQUIRED)
find_package(flatbuffers 25 CONFIG REQUIRED)

# Header-only use, so no package config is needed.
find_path(OPTSTATE_BOOST_INCLUDE_DIR boost/pfr/core_name.hpp REQUIRED DOC "Boost 1.84 or later")
find_path(OPTSTATE_XXHASH_INCLUDE_DIR xxhash.h REQUIRED DOC "xxHash 0.8 or later")
