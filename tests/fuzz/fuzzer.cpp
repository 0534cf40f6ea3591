// libFuzzer's entry points. OPTSTATE_PARSER names the parser, and the last argument is the corpus.
#include <filesystem>
#include <fstream>

#include "fuzz/parsers.hpp"

namespace {

const optstate::fuzz::Parser& chosen_parser() {
  const char* const name = std::getenv("OPTSTATE_PARSER");
  return optstate::fuzz::parsers().at(name == nullptr ? "" : name);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : chosen_parser().seeds())
    std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const optstate::fuzz::Parser& parser = chosen_parser();
  parser.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
