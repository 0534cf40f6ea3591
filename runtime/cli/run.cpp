// The command line's arguments.

#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/commands.hpp"
#include "cli/names_file.hpp"
#include "expression/names.hpp"
#include "expression/text.hpp"
#include "formats/huggingface/folder_writer.hpp"
#include "formats/registry.hpp"
#include "optstate/detail/release.hpp"
#include "optstate/load_schema.hpp"
#include "state/failure.hpp"

namespace optstate::cli {
namespace {

void add_key_option(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--key", arguments.key,
                  "Use only what lies at this dotted path, such as model or model.layers.0")
      ->type_name("PATH");
}

void add_shared_options(CLI::App& command, Arguments& arguments,
                        std::vector<std::string>& schemas) {
  command
      .add_option("--schema", schemas, "Check by this .fbs file, in place of the file's own schema")
      ->type_name("FILE")
      ->allow_extra_args(false);
  add_key_option(command, arguments);
  command
      .add_option("--optimizer", arguments.kind,
                  "The optimizer's class, where the file leaves doubt: " +
                      c10::Join(", ", schema_kinds()) + ", or your own")
      ->type_name("KIND")
      ->transform([](const std::string& given) {
        std::string kind(trimmed(given));
        if (const std::string lower = CLI::detail::to_lower(kind); find_schema(lower)) kind = lower;
        const std::vector<std::string> known = schema_kinds();
        const std::string_view closest = expression::closest_name(kind, known);
        if (!closest.empty() && closest != kind)
          std::cerr << "note: '" << detail::escaped(kind) << "' has no schema; did you mean '"
                    << closest << "'?\n";
        return kind;
      });
}

Rename parse_rename(const std::string& rule) {
  const auto refuse = [&](const char* why) {
    throw CLI::ValidationError("--rename", "'" + rule + "' " + why);
  };
  if (std::ranges::count(rule, '=') > 1)
    refuse("has more than one =; give --rename once for each rule");
  const std::size_t equals = rule.find('=');
  if (equals == std::string::npos || rule[equals + 1] == '>') refuse("is not of the form OLD=NEW");
  const std::string from(trimmed(std::string_view(rule).substr(0, equals)));
  const std::string to(trimmed(std::string_view(rule).substr(equals + 1)));
  if (detail::escaped(to) != to) refuse("has a new name that is not printable UTF-8");
  if (looks_like_code(from) || looks_like_code(to) || to.ends_with(';'))
    refuse("has quotes or a separator; write the bare names");
  return from.starts_with("*.") && to.empty() ? Rename::drop(from.substr(2))
                                              : Rename::pattern(from, to);
}

std::uint64_t parse_size_option(const std::string& text) {
  try {
    return detail::parse_shard_size(text);
  } catch (const Error& error) {
    throw CLI::ValidationError("--max-shard-size", error.what());
  }
}

std::string usage_message(const CLI::App* app, const CLI::Error& error) {
  std::string text = error.what();
  if (app->get_subcommands().empty()) {
    std::vector<std::string> names;
    for (const CLI::App* command : app->get_subcommands({})) names.push_back(command->get_name());
    text = (app->remaining().empty() ? "It needs a command"
                                     : "'" + app->remaining().front() + "' is not a command") +
           "; give one of " + c10::Join(", ", names);
  }
  return detail::escaped(text) + "\nRun with --help for more information.\n";
}

// A file that could not be read may be sound.
int verify_any(const Arguments& arguments) {
  const std::string input = arguments.input.text();
  int status = kFine;
  try {
    detail::naming_action("", [&] {
      status = is_attached_folder(arguments.input) ? verify_attached(arguments) : verify(arguments);
    });
  } catch (const Error& error) {
    throw Error(error.code() == Code::io ? "cannot verify " + input : input + " is not valid",
                error.problems(), error.hint());
  }
  return status;
}

int parse_and_run(int argc, const char* const* argv, const Host& host) {
  Arguments arguments;
  std::string first;
  std::string second;
  CLI::App app(
      "Looks into, checks, compares, converts and averages checkpoints. Reads optstate, "
      "torch.save, "
      "torch::save and safetensors files, sharded optstate and DCP directories, and Hugging Face "
      "folders, told by content. Nothing in a file is ever executed.",
      "optstate");
  app.require_subcommand(1);
  app.set_version_flag("--version", OPTSTATE_RELEASE_TEXT);
  app.failure_message(usage_message);
  app.footer("Exit status: 0 fine, 1 the input is bad or the files differ, 2 wrong usage.");

  CLI::App* const inspecting = app.add_subcommand(
      "inspect", "Show kinds, groups, steps, sizes and the tree, without reading tensors");
  inspecting->add_flag("--json", arguments.json, "Print JSON");
  inspecting->add_flag(
      "--stats", arguments.stats,
      "Read the tensors, and show each field's range, norm and count of NaN and inf");
  CLI::App* const verifying =
      app.add_subcommand("verify", "Check the checksums and the schema's rules");
  verifying->add_flag("--finite", arguments.finite, "Also look for NaN and inf in tensors");
  for (CLI::App* command : {inspecting, verifying}) command->add_option("FILE", first)->required();

  CLI::App* const comparing = app.add_subcommand("diff", "Compare names, options and tensors");
  comparing->add_option("A", first)->required();
  comparing->add_option("B", second)->required();
  comparing->add_flag("--json", arguments.json, "Print JSON");

  CLI::App* const following = app.add_subcommand(
      "history", "Follow each field over a run's steps, and find what went bad or jumped");
  following->add_option("RUN", first, "The folder of a CheckpointDirectory")->required();
  following->add_option("--field", arguments.field, "Only this field, such as exp_avg_sq or value")
      ->type_name("NAME");
  following->add_option("--top", arguments.top, "How many tensors to name (10)")
      ->check(CLI::Range(1, 1'000'000'000))
      ->option_text("COUNT");
  following->add_flag("--json", arguments.json, "Print JSON");
  std::filesystem::path picture;
  following->add_option("--plot", picture, "Draw it into this .png, .svg or .pdf file")
      ->type_name("FILE");

  CLI::App* const averaging =
      app.add_subcommand("average", "Write the mean of checkpoints' weights");
  std::vector<std::string> inputs;
  averaging->add_option("IN", inputs, "Two or more checkpoints")->required()->expected(2, -1);
  averaging->add_option("-o,--output", second, "Ends in .optstate, .pt or .safetensors")
      ->required()
      ->type_name("OUT");
  for (CLI::App* command : {following, averaging}) add_key_option(*command, arguments);

  CLI::App* const converting =
      app.add_subcommand("convert", "Write a checkpoint in another format");
  converting->add_option("IN", first)->required();
  converting->add_option("OUT", second, "Ends in .optstate, .pt or .safetensors")->required();
  std::string to;
  converting
      ->add_option("--to", to,
                   "Write OUT as a PyTorch Distributed Checkpoint directory, as a folder of "
                   "weights for from_pretrained(), or as one module's archive for torch::load")
      ->transform(CLI::IsMember({"dcp", "huggingface", "libtorch"}, CLI::ignore_case));
  converting->add_flag("--compress", arguments.compress, "Compress an .optstate file without loss");
  std::string dtype;
  converting->add_option("--dtype", dtype, "For huggingface: cast floating-point tensors to this")
      ->transform(CLI::IsMember({"float16", "bfloat16", "float32", "float64"}, CLI::ignore_case));
  std::string shard_size;
  converting
      ->add_option("--max-shard-size", shard_size, "For huggingface: the most in one file (5GB)")
      ->type_name("SIZE");
  converting
      ->add_option("--names", arguments.names_file,
                   "For a file with no parameter names: one on each line, in its order")
      ->type_name("FILE");
  std::vector<std::string> renames;
  converting
      ->add_option("--rename", renames,
                   "Replace leading segments of names, where * is any one; *.SEGMENT= drops a "
                   "segment at any depth")
      ->type_name("OLD=NEW")
      ->allow_extra_args(false);
  std::vector<std::string> schemas;
  for (CLI::App* command : {inspecting, verifying, comparing, converting})
    add_shared_options(*command, arguments, schemas);

  try {
    app.parse(argc, argv);
    if (!averaging->parsed()) arguments.input = host.locate(first);
    for (const std::string& each : inputs) arguments.inputs.push_back(host.locate(each));
    if (averaging->parsed() && !detail::format_for(second))
      throw CLI::ValidationError("-o", "it must end in .optstate, .pt or .safetensors");
    if (following->count("--plot") > 0) {
      if (!host.plot)
        throw CLI::ValidationError("--plot", "Python draws it; run `python -m optstate history`");
      const std::filesystem::path type = picture.extension();
      if (type != ".png" && type != ".svg" && type != ".pdf")
        throw CLI::ValidationError("--plot", "it must end in .png, .svg or .pdf");
      if (!is_directory(absolute(picture).parent_path()))
        throw CLI::ValidationError("--plot", "its folder does not exist");
      host.prepare_plot();
      arguments.plot = [&](const std::string& json) { host.plot(json, picture); };
    }
    if (!second.empty()) arguments.second = host.locate(second);
    if (to == "dcp") arguments.format = FileFormat::dcp;
    if (to == "libtorch") arguments.format = FileFormat::libtorch;
    if (converting->parsed() && to.empty() && !detail::format_for(arguments.second.path()))
      throw CLI::ValidationError(
          "OUT", "it must end in .optstate, .pt or .safetensors, unless --to is given");
    if (arguments.compress &&
        (!to.empty() || detail::format_for(arguments.second.path()) != detail::Format::native))
      throw CLI::ValidationError("--compress", "it is for an .optstate file");
    for (const char* option : {"--dtype", "--max-shard-size"}) {
      if (to != "huggingface" && converting->count(option) > 0)
        throw CLI::ValidationError(option, "it is for --to huggingface");
    }
    for (const char* option : {"--names", "--optimizer", "--schema"}) {
      if (to == "huggingface" && converting->count(option) > 0)
        throw CLI::ValidationError(option, "it is for an optimizer, and not for weights");
    }
    if (!dtype.empty()) arguments.dtype = detail::dtype_named(dtype);
    if (converting->count("--max-shard-size") > 0)
      arguments.max_shard_size = parse_size_option(shard_size);
    for (const std::string& rule : renames) arguments.renames.push_back(parse_rename(rule));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kFine : kWrongUsage;
  }
  for (const std::string& file : schemas) arguments.schemas.push_back(load_schema(file));
  if (following->parsed()) return history(arguments);
  if (averaging->parsed()) return average(arguments);
  if (comparing->parsed()) return diff(arguments);
  if (verifying->parsed()) return verify_any(arguments);
  int status = kFine;
  const std::string input = arguments.input.text();
  if (inspecting->parsed())
    detail::naming_action("cannot inspect " + input, [&] {
      status =
          is_attached_folder(arguments.input) ? inspect_attached(arguments) : inspect(arguments);
    });
  if (converting->parsed())
    detail::naming_action("cannot convert " + input + " to " + arguments.second.text(), [&] {
      status = to == "huggingface" ? export_folder(arguments) : convert(arguments);
    });
  return status;
}

}  // namespace

int run(int argc, const char* const* argv, const Host& host) {
  int status = kBadInput;
  try {
    status = parse_and_run(argc, argv, host);
  } catch (const std::exception& error) {
    std::cerr << "optstate: " << expression::escaped(error.what(), "\n\t") << '\n';
  }
  std::cout.flush();
  return status;
}

}  // namespace optstate::cli
