// Each parser of this project, as a function of bytes. It may refuse them, and do nothing worse.
#pragma once

#include <functional>
#include <optstate/dict.hpp>
#include <string>
#include <vector>

namespace optstate::fuzz {

struct Parser {
  /// Valid inputs, from the project's own writers.
  std::function<std::vector<std::string>()> seeds;
  /// Returns whether the bytes were accepted.
  std::function<bool(const std::string&)> run;
};

/// By name: manifest, shards, pickle, zip, safetensors, dcp, index, schema and expression.
const Dict<Parser>& parsers();

}  // namespace optstate::fuzz
