// optstatec: turns an optimizer schema into a C++ header, or compares two versions of a schema.

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>

#include "compat/compat.hpp"
#include "emit/header.hpp"
#include "expression/text.hpp"
#include "frontend/frontend.hpp"

namespace optstate::codegen {
namespace {

namespace fs = std::filesystem;

constexpr int kBadInput = 1;
constexpr int kWrongUsage = 2;

struct Arguments {
  std::vector<fs::path> schemas;
  fs::path output = ".";
  fs::path depfile;
  std::vector<fs::path> includes;
  std::vector<fs::path> compat;
  bool only_checks = false;
  bool is_strict = false;
};

// An unchanged header keeps its time stamp, so that nothing is recompiled.
void write_if_changed(const fs::path& file, const std::string& text) {
  std::ifstream old(file, std::ios::binary);
  if (old && std::string(std::istreambuf_iterator<char>(old), {}) == text) return;
  fs::create_directories(fs::absolute(file).parent_path());
  const fs::path temporary = file.string() + ".tmp";
  std::ofstream stream(temporary, std::ios::binary);
  stream << text;
  stream.close();
  if (!stream) {
    throw std::runtime_error(
        fmt::format("cannot write {}: {}", file.string(), std::strerror(errno)));
  }
  fs::rename(temporary, file);
}

std::string make_escaped(const fs::path& path) {
  std::string escaped;
  for (const char c : fs::absolute(path).string()) {
    if (c == '\n' || c == '\r')
      throw std::runtime_error("a depfile cannot name " + path.string() +
                               ", which has a line break");
    if (c == ' ' || c == '#') escaped += '\\';
    if (c == '$') escaped += '$';
    escaped += c;
  }
  return escaped;
}

std::optional<Model> read_whole(const fs::path& schema, const Arguments& arguments,
                                Diagnostics& diagnostics) {
  std::optional<Model> model = read_schema(schema, arguments.includes, diagnostics);
  if (!model || !model->optimizers.empty()) return model;
  if (model->tables.empty() && model->enums.empty()) {
    diagnostics.error({&model->sources.front(), 0}, "this schema declares nothing");
  } else {
    diagnostics.warning(model->tables.empty() ? model->enums.front().at : model->tables.front().at,
                        "no table here is an optimizer; add one such as: table Mine (optimizer: "
                        "\"mine\") { group: Group; state: State; }");
  }
  return model;
}

// It writes nothing unless all the schemas are sound.
void generate(const Arguments& arguments, Diagnostics& diagnostics) {
  std::map<fs::path, Model> models;
  for (const fs::path& schema : arguments.schemas) {
    std::optional<Model> model = read_whole(schema, arguments, diagnostics);
    if (!model || arguments.only_checks) continue;
    const fs::path header = arguments.output / schema.filename().replace_extension(".hpp");
    const auto [known, is_new] = models.try_emplace(header, *std::move(model));
    const std::string& other = known->second.sources.front().path;
    if (!is_new && !fs::equivalent(other, schema))
      diagnostics.error(schema.string(),
                        fmt::format("{} also gives {}; rename one", other, header.string()));
  }
  if (!diagnostics.empty()) return;
  std::string rules;
  for (const auto& [header, model] : models) {
    write_if_changed(header, emit_header(model));
    if (arguments.depfile.empty()) continue;
    rules += make_escaped(header) + ":";
    for (const Source& source : model.sources) rules += " " + make_escaped(source.path);
    rules += "\n";
  }
  if (!rules.empty()) write_if_changed(arguments.depfile, rules);
}

void compare(const Arguments& arguments, Diagnostics& diagnostics) {
  const auto previous = read_schema(arguments.compat[0], arguments.includes, diagnostics);
  const auto next = read_schema(arguments.compat[1], arguments.includes, diagnostics);
  if (!previous || !next) return;
  if (previous->optimizers.empty()) {
    diagnostics.error({&previous->sources.front(), 0}, "this schema declares no optimizer");
  }
  check_compatibility(*previous, *next, diagnostics);
}

int run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Generates DIR/SCHEMA.hpp from each optimizer schema, SCHEMA.fbs.", "optstatec");
  auto* schema = app.add_option("schema", arguments.schemas, "The schemas to compile");
  app.add_flag("--check", arguments.only_checks, "Report errors, and write nothing");
  app.add_flag("--Werror", arguments.is_strict, "Count warnings as errors");
  app.add_option("-o,--output", arguments.output, "Where to write the header")->type_name("DIR");
  app.add_option("-I,--include", arguments.includes, "Also search DIR for included schemas")
      ->type_name("DIR")
      ->allow_extra_args(false);
  app.add_option("--depfile", arguments.depfile, "List the schemas read, for a build system")
      ->type_name("FILE");
  app.add_option("--compat", arguments.compat, "List the changes in NEW that break OLD's files")
      ->expected(2)
      ->option_text("OLD NEW")
      ->excludes(schema);
  app.set_version_flag("--version", OPTSTATE_VERSION);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return expression::escaped(error.what()) + "\nRun with --help for more information.\n";
  });
  app.footer("Exit status: 0 fine, 1 a bad schema or a breaking change, 2 wrong usage.");
  try {
    app.parse(argc, argv);
    if (arguments.schemas.empty() && arguments.compat.empty()) throw CLI::RequiredError("A schema");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  // The prelude lies at the same relative path in a build tree and in an install.
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  arguments.includes.push_back(bin.parent_path() / "share/optstate/schema");

  Diagnostics diagnostics(arguments.is_strict);
  if (arguments.compat.empty()) {
    generate(arguments, diagnostics);
  } else {
    compare(arguments, diagnostics);
  }
  fmt::print(stderr, "{}", diagnostics.render());
  return diagnostics.empty() ? 0 : kBadInput;
}

}  // namespace
}  // namespace optstate::codegen

int main(int argc, char** argv) {
  try {
    return optstate::codegen::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "optstatec: error: %s\n",
                 optstate::expression::escaped(error.what()).c_str());
    return optstate::codegen::kBadInput;
  }
}
