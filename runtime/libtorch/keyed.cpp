#include "optstate/keyed.hpp"

#include <c10/util/Type.h>

#include "libtorch/builtin.hpp"
#include "libtorch/keyed_optimizer.hpp"
#include "optstate/tree.hpp"
#include "pipeline/whole/gradients.hpp"
#include "schema/records.hpp"
#include "sharding/live_tensor.hpp"
#include "state/renaming.hpp"

namespace optstate {
namespace {

std::string class_name(const std::type_info& type) { return c10::demangle(type.name()); }

[[noreturn]] void refuse_class(const torch::optim::Optimizer& optimizer, const std::string& why) {
  throw Error("cannot key " + class_name(typeid(optimizer)),
              {{.code = Code::unsupported, .message = why}});
}

detail::StateTable captured(const Keyed& optimizer) {
  detail::StateTable state;
  detail::naming_action("cannot take the optimizer's state", [&] {
    state = std::get<detail::StateTable>(detail::Access::implementation(optimizer).capture({}));
  });
  return state;
}

Keyed keyed_through(std::shared_ptr<const detail::Adapter> adapter,
                    torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters) {
  return detail::Access::make<Keyed>(
      std::make_unique<detail::KeyedOptimizer>(optimizer, std::move(adapter), named_parameters));
}

}  // namespace

Keyed::Keyed(std::unique_ptr<detail::KeyedOptimizer> implementation)
    : implementation_(std::move(implementation)) {}
Keyed::Keyed(Keyed&& other) noexcept = default;
Keyed& Keyed::operator=(Keyed&& other) noexcept = default;
Keyed::~Keyed() = default;

detail::KeyedOptimizer& Keyed::implementation() const {
  if (implementation_ == nullptr) detail::fail(Code::usage, "the optimizer was moved from");
  implementation_->require_optimizer();
  return *implementation_;
}

torch::optim::Optimizer& Keyed::optimizer() const { return implementation().optimizer(); }
const Schema& Keyed::schema() const { return *implementation().schema(); }
at::Tensor Keyed::step(torch::optim::Optimizer::LossClosure closure) {
  detail::finish_overlapped_copies();
  at::Tensor loss = optimizer().step(std::move(closure));
  for (const torch::optim::OptimizerParamGroup& group : optimizer().param_groups())
    std::ranges::for_each(group.params(), detail::mark_gradient_as_used);
  return loss;
}
void Keyed::zero_grad(bool set_to_none) { optimizer().zero_grad(set_to_none); }
Map& Keyed::extra_options(std::size_t group) { return implementation().extra_options(group); }
void Keyed::add_hooks(Hooks hooks) { implementation().add_hooks(std::move(hooks)); }

void Keyed::add_param_group(const ParamGroup& group, const NamedTensors& more_names) {
  detail::naming_action("cannot add the group",
                        [&] { implementation().add_param_group(group, more_names); });
}

void Keyed::replace(const std::string& name, const at::Tensor& next, const at::Tensor& sources,
                    std::int64_t dim) {
  detail::naming_action("cannot replace " + name,
                        [&] { implementation().replace(name, next, sources, dim); });
}

void Keyed::rekey(const NamedTensors& named_parameters, std::optional<std::size_t> group_for_new) {
  detail::naming_action("cannot follow the model",
                        [&] { implementation().rekey(named_parameters, group_for_new); });
}

void Keyed::init_state() {
  detail::naming_action("cannot create the state", [&] { implementation().init_state(); });
}

StateDict Keyed::state_dict() const { return state_dict_of(captured(*this)); }

LoadReport Keyed::load_state_dict(StateDict state, const LoadOptions& options) {
  const auto open = [&] {
    detail::Document document;
    document.insert(detail::kRootEntry, detail::table_of(std::move(state)));
    return document;
  };
  return detail::load_document("cannot load the state", open, detail::members_of(*this),
                               detail::Selection::lone_optimizer, options);
}

std::string format_tree(const Keyed& optimizer, const Ranks& ranks) {
  Dict<std::string> labels;
  for (const detail::LiveTensor& tensor :
       detail::live_tensors(detail::Access::implementation(optimizer).tensors(), &ranks)) {
    if (tensor.box)
      labels[tensor.names.front()] = part_name(tensor.global_names.front(), tensor.box) + " of " +
                                     detail::shape_text(tensor.shape);
  }
  detail::StateTable state = captured(optimizer);
  detail::rename_params(state, [&](const std::string& name) {
    return labels.contains(name) ? labels.at(name) : name;
  });
  return format_tree(state_dict_of(state));
}

Keyed keyed(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters,
            const Binding& binding) {
  const auto& adapter = detail::Access::adapter(binding);
  if (adapter == nullptr || !adapter->accepts(optimizer)) {
    refuse_class(optimizer, "the binding is for another class");
  }
  return keyed_through(adapter, optimizer, named_parameters);
}

Keyed keyed(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters) {
  if (const auto* carrier = dynamic_cast<const detail::CarriesSchema*>(&optimizer)) {
    return keyed_through(carrier->adapter(), optimizer, named_parameters);
  }
  for (const auto& [type, adapter] : detail::builtin_adapters()) {
    if (*type == typeid(optimizer)) return keyed_through(adapter, optimizer, named_parameters);
    if (adapter->accepts(optimizer)) {
      refuse_class(optimizer,
                   c10::str("it derives from ", class_name(*type),
                            " and may hold more state; if it does not, pass optstate::schema_of(\"",
                            adapter->schema().kind(), "\") as the third argument"));
    }
  }
  refuse_class(optimizer,
               "it has no schema; derive it from optstate::Optimizer, or pass an optstate::bind() "
               "as the third argument");
}

Keyed keyed(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters,
            const Schema& schema) {
  const auto* const carrier = dynamic_cast<const detail::CarriesSchema*>(&optimizer);
  std::shared_ptr<const detail::Adapter> adapter =
      carrier != nullptr ? carrier->adapter() : nullptr;
  for (const auto& builtin : detail::builtin_adapters()) {
    if (const auto& [type, own] = builtin; own->accepts(optimizer)) adapter = own;
  }
  const bool was_loaded = detail::rules_of(schema).hooks.owner != nullptr;
  if (adapter != nullptr && (was_loaded || adapter->schema().kind() == schema.kind())) {
    Keyed handle = keyed_through(adapter, optimizer, named_parameters);
    detail::naming_action("cannot key " + class_name(typeid(optimizer)), [&] {
      if (was_loaded) detail::Access::implementation(handle).use_schema(schema);
    });
    return handle;
  }
  refuse_class(optimizer, c10::str("it does not derive from libtorch's class for ", schema.kind(),
                                   "; pass an optstate::bind() as the third argument"));
}

namespace detail {

Keyed make_keyed(const OptimizerFactory& factory, const NamedTensors& named_parameters,
                 const std::vector<ParamGroup>& groups) {
  std::unique_ptr<torch::optim::Optimizer> optimizer = factory({});
  optimizer->param_groups().clear();
  Keyed handle = keyed(*optimizer, named_parameters);
  detail::Access::implementation(handle).own(std::move(optimizer));
  for (const ParamGroup& group : groups) handle.add_param_group(group);
  if (groups.empty()) {
    ParamGroup all;
    ska::flat_hash_set<const void*> listed;
    for (const auto& [name, tensor] : named_parameters.items) {
      if (tensor.defined() && listed.insert(tensor.unsafeGetTensorImpl()).second)
        all.params.push_back(name);
    }
    handle.add_param_group(all);
  }
  return handle;
}

void read_records(const Keyed& optimizer, const Schema& schema, RecordSink& sink) {
  if (Access::implementation(optimizer).read_directly(schema, sink)) return;
  read_records(captured(optimizer), schema, sink);
}

std::vector<Member> members_of(const Keyed& optimizer) {
  return {{kRootEntry, &detail::Access::implementation(optimizer)}};
}

void run_setter(std::string_view field, const std::function<void()>& setter) {
  Problem problem{
      .code = Code::bad_value, .path = {field}, .message = "is refused by its setter: "};
  try {
    return setter();
  } catch (const c10::Error& error) {
    problem.message += error.what_without_backtrace();
  } catch (const std::exception& error) {
    problem.message += error.what();
  }
  raise(std::move(problem));
}

void throw_wrong_class(const std::type_info& found, const std::type_info& wanted) {
  raise(mismatch(Code::wrong_type, {}, "the optimizer holds a", class_name(found),
                 class_name(wanted)));
}

}  // namespace detail
}  // namespace optstate
