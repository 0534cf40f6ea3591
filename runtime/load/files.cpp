#include "load/files.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <deque>

#include "interop/formats.hpp"
#include "interop/select.hpp"
#include "load/unmatched.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

// An upper bound on the new CPU tensors of a load with no casts.
std::size_t tensor_bytes(const Document& document) {
  std::size_t total = 0;
  const TensorVisitor count = [&](const Trail&, const Value& tensor) {
    const TensorInfo info = *info_of(tensor);
    if (info.sparse) return;
    const std::size_t size = static_cast<std::size_t>(info.numel()) * c10::elementSize(info.dtype);
    total += size + (size >= kLargeTensorBytes ? kBlockBytes : kTensorAlignment);
  };
  visit_tensors(document, count);
  // Expanded views can claim any size. Address space is plentiful, but not without end.
  return std::min(total, std::size_t{1} << 40U);
}

// Whether the root entry as a whole stands for the only member, as a bare state_dict does.
bool is_bare(const Document& document, const std::vector<Member>& members,
             const LoadOptions& options) {
  const Value* const root =
      document.contains(kRootEntry) ? std::get_if<Value>(&document.at(kRootEntry)) : nullptr;
  if (members.size() != 1 || root == nullptr || !root->is<Map>()) return false;
  const Value* const named = root->as<Map>().find(members.front().name);
  const bool is_module = members.front().participant->is_module();
  if (named != nullptr && (named->is<Map>() || !is_module)) return false;
  return is_module || !options.key.empty();
}

void stage_entries(Document& document, const std::vector<Member>& members, Selection selection,
                   std::deque<Entry>& converted, Load& load) {
  std::vector<std::string> missing;
  for (const Member& member : members) {
    Entry* saved = document.find(member.name);
    if (saved == nullptr && members.size() == 1) saved = document.find(kRootEntry);
    if (saved == nullptr) {
      missing.push_back(member.name);
      continue;
    }
    const Schema* const schema = member.participant->schema();
    if (std::holds_alternative<StateDict>(*saved) == (schema != nullptr)) {
      load.stage(member.name, *member.participant, *saved);
    } else if (schema == nullptr) {
      load.add({.code = Code::wrong_type,
                .message = "is an optimizer in the file, but not here",
                .entry = member.name});
    } else if (load.attempt(Trail(member.name), [&] {
                 converted.emplace_back(take_optimizer({{kRootEntry, *saved}}, schema));
               })) {
      load.stage(member.name, *member.participant, converted.back());
    }
  }
  std::vector<std::string> unexpected;
  for (const auto& entry : document) {
    const bool claimed = std::ranges::count(members, entry.first, &Member::name) > 0 ||
                         (entry.first == kRootEntry && members.size() == 1);
    if (!claimed && selection == Selection::all_entries) unexpected.push_back(entry.first);
  }
  report_unmatched(missing, unexpected, {}, "the checkpoint", /*suggest=*/false, load);
}

}  // namespace

LoadReport load_document(const std::string& action, const std::function<Document()>& open,
                         const std::vector<Member>& members, Selection selection,
                         const LoadOptions& options) {
  // Tensors made in inference mode could never be trained.
  const c10::InferenceMode training(false);
  const at::NoGradGuard no_grad;
  Document document;
  std::deque<Entry> converted;
  std::optional<Load> load;
  doing(action, [&] {
    document = select(open(), options.key);
    if (selection != Selection::lone_optimizer && !is_bare(document, members, options)) {
      document = with_entries(std::move(document));
    }
    load.emplace(options, tensor_bytes(document));
    if (selection == Selection::lone_optimizer) {
      Participant& optimizer = *members.front().participant;
      load->stage("", optimizer,
                  converted.emplace_back(take_optimizer(std::move(document), optimizer.schema())));
    } else {
      stage_entries(document, members, selection, converted, *load);
    }
    load->apply();
  });
  return load.value().finish();
}

LoadReport load_file(const std::filesystem::path& path, const std::vector<Member>& members,
                     Selection selection, const LoadOptions& options) {
  return load_document(
      "cannot load " + path.string(), [&] { return read_document(path); }, members, selection,
      options);
}

}  // namespace optstate::detail
