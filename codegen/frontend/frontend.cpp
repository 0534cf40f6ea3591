#include "frontend/frontend.hpp"

#include <flatbuffers/idl.h>
#include <flatbuffers/util.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iterator>
#include <regex>

#include "frontend/build_model.hpp"
#include "frontend/check.hpp"
#include "frontend/deprecated.hpp"
#include "frontend/lets.hpp"
#include "frontend/misspellings.hpp"
#include "frontend/outline.hpp"
#include "frontend/warnings.hpp"

namespace optstate::codegen {
namespace {

namespace fs = std::filesystem;

const Source* find_source(const Model& model, const fs::path& file) {
  std::error_code ignored;
  for (const Source& source : model.sources) {
    if (fs::equivalent(source.path, file, ignored)) return &source;
  }
  return nullptr;
}

// Reads the file and all that it includes, searching as FlatBuffers' parser does.
void read_sources(const fs::path& file, const std::vector<fs::path>& directories, Model& model,
                  Diagnostics& diagnostics) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream || fs::is_directory(file)) {
    diagnostics.error(file.string(), fmt::format("cannot read the schema: {}",
                                                 std::strerror(stream ? EISDIR : errno)));
    return;
  }
  constexpr std::size_t kMostBytes = std::size_t{4} << 20U;
  std::string text(kMostBytes + 1, '\0');
  text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMostBytes) {
    diagnostics.error(file.string(), "this is larger than 4 MiB, so it is no schema");
    return;
  }
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  }
  const Source& source = model.sources.emplace_back(Source{file.lexically_normal().string(), text});
  if (source.text.find('\0') != std::string::npos) {
    diagnostics.error(source.path, "this is UTF-16 or binary data; save the schema as UTF-8");
    return;
  }
  const std::vector<SchemaToken> tokens = scan_tokens(source);
  for (std::size_t i = 0; i + 1 < tokens.size(); ++i) {
    const std::string_view quoted = tokens[i + 1].text;
    if (tokens[i].text != "include" || quoted.size() < 2 || quoted[0] != '"') continue;
    const fs::path name(quoted.substr(1, quoted.size() - 2));
    fs::path found = file.parent_path() / name;
    for (const fs::path& directory : directories) {
      if (!fs::exists(found)) found = directory / name;
    }
    if (!fs::exists(found)) {
      diagnostics.error(tokens[i + 1].at,
                        fmt::format("cannot find {}; name its directory with -I", quoted));
    } else if (find_source(model, found) == nullptr) {
      read_sources(found, directories, model, diagnostics);
    }
  }
}

// The parser gives the position just past the token that it stopped at.
Location token_before(const Source& source, std::size_t line, std::size_t column) {
  const std::string parsed = with_strings_on_one_line(source);
  std::size_t offset = 0;
  for (std::size_t i = 1; i < line; ++i) offset = parsed.find('\n', offset) + 1;
  Location at{&source, 0};
  for (const SchemaToken& token : scan_tokens(source)) {
    if (token.at.offset < offset + column) at = token.at;
  }
  return at;
}

void report_parser_error(const std::string& log, const Model& model, Diagnostics& diagnostics) {
  const std::regex pattern(R"((?:^|\n)([^\n]*):(\d+): (\d+): error: ([^\n]*))");
  std::smatch match;
  const Source* source =
      std::regex_search(log, match, pattern) ? find_source(model, match.str(1)) : nullptr;
  if (source == nullptr) {
    diagnostics.error(model.sources.front().path, log);
    return;
  }
  diagnostics.error(token_before(*source, std::stoul(match.str(2)), std::stoul(match.str(3))),
                    match.str(4));
}

// The parser reads included files by itself, through one function for the whole process.
bool parse_sources(const Model& model, const fs::path& file, const char** search_path,
                   flatbuffers::Parser& parser) {
  static thread_local const Model* current = nullptr;
  static const flatbuffers::LoadFileFunction load_other =
      flatbuffers::SetLoadFileFunction([](const char* path, bool binary, std::string* text) {
        const Source* const source = current ? find_source(*current, path) : nullptr;
        if (source == nullptr) return load_other(path, binary, text);
        *text = with_strings_on_one_line(*source);
        return true;
      });
  current = &model;
  const bool parsed = parser.Parse(with_strings_on_one_line(model.sources.front()).c_str(),
                                   search_path, file.c_str());
  current = nullptr;
  return parsed;
}

std::optional<Model> read_model(const fs::path& file,
                                const std::vector<fs::path>& include_directories,
                                Diagnostics& diagnostics) {
  const std::size_t earlier_errors = diagnostics.size();
  Model model;
  read_sources(file, include_directories, model, diagnostics);
  if (diagnostics.size() > earlier_errors) return std::nullopt;

  Outline outline;
  for (const Source& source : model.sources) add_to_outline(source, outline);

  flatbuffers::IDLOptions options;
  options.no_warnings = true;
  // Nothing is generated. For C++, FlatBuffers 2 would refuse a string's default.
  options.lang_to_generate = flatbuffers::IDLOptions::kRust;
  flatbuffers::Parser parser(options);
  // The parser stops at its first error. Letting unknown attributes through, and going on after
  // unknown types, leaves both to checks that report every one.
  for (const auto& [name, item] : outline) {
    for (const OutlinedAttribute& attribute : item.attributes) {
      parser.known_attributes_.emplace(attribute.name.text, false);
    }
  }
  std::vector<const char*> search_path;
  search_path.reserve(include_directories.size() + 1);
  for (const fs::path& directory : include_directories) search_path.push_back(directory.c_str());
  search_path.push_back(nullptr);
  const bool parsed = parse_sources(model, file, search_path.data(), parser);
  const bool lacks_type =
      parser.error_.find("type referenced but not defined") != std::string::npos;
  if (!parsed) report_likely_causes(model, outline, diagnostics);
  if (parsed || (lacks_type && diagnostics.size() == earlier_errors)) {
    build_model(parser, outline, model, diagnostics);
    expand_outer_lets(model, diagnostics);
    retire_deprecated(model, diagnostics);
    check_model(model, diagnostics);
  }
  if (!parsed && diagnostics.size() == earlier_errors) {
    report_parser_error(parser.error_, model, diagnostics);
  }
  if (diagnostics.size() > earlier_errors) return std::nullopt;
  return model;
}

}  // namespace

std::optional<Model> read_schema(const fs::path& file,
                                 const std::vector<fs::path>& include_directories,
                                 Diagnostics& diagnostics) {
  std::optional<Model> model = read_model(file, include_directories, diagnostics);
  for (std::size_t i = 0; model && !include_directories.empty() && i < model->optimizers.size();
       ++i) {
    const Optimizer& optimizer = model->optimizers[i];
    Diagnostics ignored;
    const std::optional<Model> shipped = read_model(
        include_directories.back() / "optimizers" / fmt::format("{}.fbs", optimizer.kind()),
        include_directories, ignored);
    if (shipped && !shipped->optimizers.empty())
      warn_if_unlike(optimizer, shipped->optimizers.front(), diagnostics);
  }
  return model;
}

}  // namespace optstate::codegen
