// Describing a libtorch optimizer. Saving and loading are in keyed_transfer.cpp.
#include "libtorch/keyed_optimizer.hpp"

#include <algorithm>

#include "libtorch/builtin.hpp"
#include "optstate/detail/reach.hpp"
#include "optstate/detail/schema_optimizer.hpp"
#include "schema/conform.hpp"
#include "schema/initial.hpp"
#include "schema/interpreter.hpp"
#include "schema/wire.hpp"
#include "schema/wrapping.hpp"

namespace optstate::detail {

namespace {

bool has_same_fields(const TableRules& a, const TableRules& b) {
  return std::ranges::equal(a.fields, b.fields, [](const FieldRules& x, const FieldRules& y) {
    return x.spec.name == y.spec.name && x.spec.type == y.spec.type &&
           x.spec.container == y.spec.container && x.spec.nullable == y.spec.nullable &&
           x.spec.optional == y.spec.optional && has_same_fields(x.table, y.table);
  });
}

}  // namespace

void ParamNames::add(const NamedTensors& named) {
  Dict<at::Tensor> tensors = tensors_;
  tensors.reserve(tensors.size() + named.items.size());
  Problems problems;
  for (const auto& [name, tensor] : named.items) {
    if (tensor.defined() && !tensors.insert(name, tensor) && !tensors.at(name).is_same(tensor)) {
      problems.push_back(
          {.code = Code::ambiguous, .path = {name}, .message = "two tensors have this name"});
    }
  }
  if (!problems.empty()) throw Error("cannot name the parameters", std::move(problems));
  numbers_.reserve(tensors.size());
  for (auto added = tensors.begin() + std::ssize(tensors_); added != tensors.end(); ++added) {
    const auto [number, is_new] = numbers_.emplace(added->second.unsafeGetTensorImpl(), count());
    (is_new ? names_.emplace_back() : names_[number->second]).push_back(added->first);
  }
  tensors_ = std::move(tensors);
}

std::size_t ParamNames::number_of(const void* tensor_impl) const {
  const auto found = numbers_.find(tensor_impl);
  return found == numbers_.end() ? kUnnamed : found->second;
}

KeyedOptimizer::KeyedOptimizer(torch::optim::Optimizer& optimizer,
                               std::shared_ptr<const Adapter> adapter,
                               const NamedTensors& named_parameters)
    : optimizer_(optimizer), life_(watch_optimizer(optimizer)), adapter_(std::move(adapter)) {
  names_.add(named_parameters);
  if (const auto* own = dynamic_cast<const SchemaOptimizer*>(&optimizer); own && own->inner_)
    inner_ = std::make_unique<KeyedOptimizer>(*own->inner_, own->inner_adapter_, named_parameters);
  share_names(named_parameters);
}

void KeyedOptimizer::share_names(const NamedTensors& named) const {
  if (auto* own = dynamic_cast<SchemaOptimizer*>(&optimizer_)) own->add_names(named);
}

KeyedOptimizer& KeyedOptimizer::inner() const {
  inner_->names_ = names_;
  return *inner_;
}

bool KeyedOptimizer::declares_option(const Key& key) const {
  return !declared_among({{key, None()}}, rules_of(*schema()).group).empty() ||
         (inner_ && inner_->declares_option(key));
}

void KeyedOptimizer::require_optimizer() const {
  if (life_.has_ended())
    fail(
        Code::usage,
        "the optimizer was destroyed before its Keyed handle; keep it alive as long as the handle");
  if (defaults_of(optimizer_) == nullptr && optimizer_.param_groups().empty())
    fail(Code::usage, "the optimizer was moved from");
}

void KeyedOptimizer::use_schema(const Schema& schema) {
  const SchemaRules& own = rules_of(adapter_->schema());
  for (const auto table : {&SchemaRules::group, &SchemaRules::state, &SchemaRules::global}) {
    if (!has_same_fields(own.*table, rules_of(schema).*table))
      fail(Code::wrong_optimizer, "the schema ", schema.kind(), " must have the fields of ",
           own.spec.kind, ", in their order; only the rules may differ");
  }
  loaded_schema_ = schema;
}

Map& KeyedOptimizer::extra_options(std::size_t group) {
  if (inner_) return inner_->extra_options(group);
  if (group >= optimizer_.param_groups().size())
    fail(Code::usage, "the optimizer has no group ", group);
  if (group >= kept_.size()) kept_.resize(group + 1);
  return kept_[group].extra;
}

bool KeyedOptimizer::is_honoured(const FieldRules& option, const Record& options) const {
  const SchemaRules& rules = rules_of(*schema());
  const std::string_view text = adapter_->requirement(option.spec.name);
  if (text.empty()) return true;
  const Rule requirement{Interpreter(rules.spec).formula(*rules.group.spec, text, Attribute::check),
                         text};
  const Seen self(options);
  Case alone;
  const Question question{&alone, &self};
  // Options that are in doubt fail the load by themselves.
  return (!options.in_doubt.empty() && !question.can_answer(requirement)) ||
         question.holds(requirement);
}

Record KeyedOptimizer::options_of(const torch::optim::OptimizerOptions& options,
                                  const KeptOptions& kept) const {
  const TableRules& table = rules_of(*schema()).group;
  Record record = table.blank();
  adapter_->read_options(options, record);
  for (const FieldRules& field : table.fields) {
    if (adapter_->holds_option(field.spec.name)) continue;
    const Value* const value = kept.declared.find(field.spec.name);
    record[field.slot] = value != nullptr ? *value : field.fallback;
  }
  // A kept value may have been harmless only under options that have changed since.
  for (const auto& [name, value] : kept.declared) {
    const FieldRules& field = *table.find(name.name());
    if (!is_honoured(field, record)) record[field.slot] = field.fallback.value_or(value);
  }
  record.extra = kept.extra;
  return record;
}

KeyedOptimizer::KeptOptions KeyedOptimizer::options_to_keep(Record& options) const {
  KeptOptions kept{.extra = std::move(options.extra)};
  Problems problems;
  for (const FieldRules& field : rules_of(*schema()).group.fields) {
    const std::string_view name = field.spec.name;
    const std::optional<Value>& value = options[field.slot];
    if (!value || adapter_->holds_option(name)) continue;
    kept.declared.insert(name, *value);
    if (is_honoured(field, options)) continue;
    problems.push_back(
        {.code = Code::unsupported,
         .path = {name},
         .message = "is " + to_string(*value) + ", which this C++ optimizer cannot honour",
         .expected = std::string(adapter_->requirement(name)),
         .found = to_string(*value)});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  return kept;
}

LiveOptimizer KeyedOptimizer::live() const {
  LiveOptimizer live(*schema());
  live.creates_missing_fields = adapter_->creates_missing_fields();
  adapter_->read_global(optimizer_, live.global);
  live.global.extra = extra_global_;
  live.read_state = [this](const at::Tensor& param, std::size_t /*position*/, Record& out) {
    const auto found = optimizer_.state().find(param.unsafeGetTensorImpl());
    if (found != optimizer_.state().end() && found->second != nullptr)
      adapter_->read_state(*found->second, out);
  };
  Problems problems;
  std::vector<std::size_t> positions(names_.count(), kNoRow);
  std::size_t with_state = 0;
  live.params.reserve(names_.count());
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    const std::size_t index = live.groups.size();
    std::vector<std::size_t> members;
    for (const at::Tensor& param : group.params()) {
      prefetch(ahead_of(param, group.params()));
      const std::size_t number = names_.number_of(param.unsafeGetTensorImpl());
      if (number == ParamNames::kUnnamed) {
        problems.push_back(
            {.code = Code::missing,
             .path = {"param_groups", index, "params", &param - group.params().data()},
             .message = "has no name; it is " + to_string(Value(param))});
        continue;
      }
      if (positions[number] == kNoRow) {
        positions[number] = live.params.size();
        live.params.push_back({names_.names(number), param, index});
        with_state += optimizer_.state().count(param.unsafeGetTensorImpl());
      }
      members.push_back(positions[number]);
    }
    live.groups.push_back(
        {std::move(members),
         options_of(group.options(), index < kept_.size() ? kept_[index] : KeptOptions())});
  }
  if (!problems.empty()) throw Error("", std::move(problems));
  if (with_state == optimizer_.state().size()) return live;
  for (const auto& entry : optimizer_.state()) {
    const std::size_t number = names_.number_of(entry.first);
    if (number == ParamNames::kUnnamed || positions[number] == kNoRow)
      live.ungrouped.push_back(number == ParamNames::kUnnamed ? "an unnamed tensor"
                                                              : names_.names(number).front());
  }
  return live;
}

void KeyedOptimizer::init_state(bool with_inner) {
  const LiveOptimizer live = this->live();
  const SchemaRules& rules = live.rules();
  auto* const carrier = dynamic_cast<CarriesSchema*>(&optimizer_);
  if (carrier == nullptr && rules.state.needs_initialize)
    fail(Code::unsupported,
         "the schema leaves some of it to the class, which makes it in its first step");
  if (inner_ && with_inner) inner().init_state();
  const std::unique_ptr<Cases> cases = live.cases();
  Record record = rules.state.blank();
  for (const LiveOptimizer::Param& param : live.params) {
    void* const key = param.tensor.unsafeGetTensorImpl();
    record.clear();
    if (optimizer_.state().count(key) == 0 &&
        complete(rules.state, record,
                 {&cases->of(param.group, info_of(param.tensor), param.names.data())}, param.tensor,
                 /*is_new=*/true)) {
      std::unique_ptr<Adapter::State> state = adapter_->make_state(record);
      if (carrier != nullptr) carrier->initialize_state(param.tensor, param.group, *state);
      optimizer_.state().emplace(key, std::move(state));
    }
    if (rules.spec.first_param_only) break;
  }
}

}  // namespace optstate::detail
