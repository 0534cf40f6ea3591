#include "libtorch/value_entry.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "pipeline/load/aliases.hpp"

namespace optstate::detail {
namespace {

class ValueParticipant final : public Participant {
 public:
  explicit ValueParticipant(ValueEntry entry) : entry_(std::move(entry)) {}

  Description describe() override {
    return {.role = entry_.is_generator ? Role::generator : Role::state,
            .is_per_process = entry_.is_generator || entry_.is_sampler};
  }
  Entry capture(const SaveOptions& /*options*/) override { return entry_.capture(); }

  void plan(Entry& saved, Load& load) override {
    const auto staged = std::make_shared<Staged>(Staged{aliases_in(load)});
    load.commits.emplace_back([staged] {});  // It lasts as long as the load.
    staged_ = staged;
    entry_.stage(std::get<Value>(saved), Stage(load, *staged->aliases, staged->steps));
    load.report.loaded.push_back(load.labelled(""));
  }

  void apply(const Map& /*attributes*/) override {
    for (const Undoable& step : staged_.lock()->steps) step.apply();
  }
  void undo() override {
    const std::vector<Undoable>& steps = staged_.lock()->steps;
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) step->undo();
  }

 private:
  struct Staged {
    std::shared_ptr<Aliases> aliases;
    std::vector<Undoable> steps{};
  };

  // The first entry to plan counts for all, since planning makes further handles.
  static std::shared_ptr<Aliases> aliases_in(const Load& load) {
    std::vector<const ValueParticipant*> all;
    for (const Member& member : load.run.members) {
      const auto* const other = dynamic_cast<const ValueParticipant*>(member.participant);
      if (other == nullptr || !member.loads) continue;
      if (const std::shared_ptr<Staged> staged = other->staged_.lock()) return staged->aliases;
      all.push_back(other);
    }
    List states;
    for (const ValueParticipant* each : all) {
      try {
        states.push_back(each->entry_.capture());
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its own plan says why.
      }
    }
    return std::make_shared<Aliases>(std::move(states));
  }

  ValueEntry entry_;
  std::weak_ptr<Staged> staged_;
};

}  // namespace

std::shared_ptr<Participant> value_participant(ValueEntry entry) {
  return std::make_shared<ValueParticipant>(std::move(entry));
}

at::Tensor view_of_numbers(const void* data, std::size_t count, at::ScalarType dtype,
                           Keepalive owner) {
  if (count == 0) return at::empty({0}, dtype);
  return at::from_blob(
      const_cast<void*>(data), {static_cast<std::int64_t>(count)},
      [kept = std::move(owner)](void*) {}, dtype);
}

Value name_of_enumerator(std::int64_t number, std::span<const std::string_view> names) {
  if (number < kFirstEnumerator || number >= kFirstEnumerator + std::ssize(names)) return number;
  const std::string_view name = names[number - kFirstEnumerator];
  return name.empty() ? Value(number) : Value(std::string(name));
}

Value number_of_enumerator(const Value& saved, std::span<const std::string_view> names) {
  if (!saved.is<std::string>()) return saved;
  std::vector<std::string_view> named(names.begin(), names.end());
  std::erase(named, "");
  const std::string_view name = named[to_choice(saved, named)];
  return kFirstEnumerator + (std::ranges::find(names, name) - names.begin());
}

}  // namespace optstate::detail
