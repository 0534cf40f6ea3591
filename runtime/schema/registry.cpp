#define OPTSTATE_SCHEMAS_ONLY

#include <algorithm>
#include <mutex>

#include "optstate/schemas/adadelta.hpp"
#include "optstate/schemas/adafactor.hpp"
#include "optstate/schemas/adagrad.hpp"
#include "optstate/schemas/adam.hpp"
#include "optstate/schemas/adam8bit.hpp"
#include "optstate/schemas/adam_mini.hpp"
#include "optstate/schemas/adamax.hpp"
#include "optstate/schemas/adamw.hpp"
#include "optstate/schemas/ademamix.hpp"
#include "optstate/schemas/apollo.hpp"
#include "optstate/schemas/asgd.hpp"
#include "optstate/schemas/kron.hpp"
#include "optstate/schemas/lbfgs.hpp"
#include "optstate/schemas/lion.hpp"
#include "optstate/schemas/lookahead.hpp"
#include "optstate/schemas/muon.hpp"
#include "optstate/schemas/nadam.hpp"
#include "optstate/schemas/normuon.hpp"
#include "optstate/schemas/radam.hpp"
#include "optstate/schemas/rmsprop.hpp"
#include "optstate/schemas/rowwiseadagrad.hpp"
#include "optstate/schemas/rprop.hpp"
#include "optstate/schemas/sam.hpp"
#include "optstate/schemas/sgd.hpp"
#include "optstate/schemas/sm3.hpp"
#include "optstate/schemas/soap.hpp"
#include "optstate/schemas/sparseadam.hpp"
#include "schema/identity.hpp"
#include "schema/rules.hpp"
#include "state/failure.hpp"

namespace optstate {
namespace {

using Registry = Dict<std::unique_ptr<const Schema>>;

template <class... Schemas>
Registry registry_of() {
  Registry registry;
  for (const Schema& schema : {schema_of<Schemas>()...})
    registry.insert(std::string(schema.kind()), std::make_unique<Schema>(schema));
  return registry;
}

const Registry& shipped() {
  using namespace schemas;  // NOLINT(google-build-using-namespace)
  static const Registry registry =
      registry_of<adadelta::Adadelta, adafactor::Adafactor, adagrad::Adagrad, adam::Adam,
                  adam8bit::Adam8bit, adamax::Adamax, adamw::AdamW, asgd::ASGD, lbfgs::LBFGS,
                  lion::Lion, muon::Muon, nadam::NAdam, radam::RAdam, rmsprop::RMSprop,
                  rowwiseadagrad::RowWiseAdagrad, rprop::Rprop, sgd::SGD, sparseadam::SparseAdam,
                  adam_mini::AdamMini, ademamix::AdEMAMix, apollo::APOLLO, kron::Kron,
                  lookahead::Lookahead, normuon::NorMuon, sam::SAM, sm3::SM3, soap::Soap>();
  return registry;
}

struct Registered {
  std::mutex mutex;
  Registry schemas;
};

Registered& registered() {
  static Registered instance;
  return instance;
}

}  // namespace

bool detail::is_shipped(std::string_view kind) { return shipped().contains(kind); }

const Schema* find_schema(std::string_view kind) {
  const std::scoped_lock lock(registered().mutex);
  const auto* found = registered().schemas.find(kind);
  if (found == nullptr) found = shipped().find(kind);
  return found == nullptr ? nullptr : found->get();
}

const Schema& schema_of(std::string_view kind) {
  if (const Schema* schema = find_schema(kind)) return *schema;
  detail::fail(Code::usage, "there is no schema of the kind '", kind, "'; there are ",
               c10::Join(", ", schema_kinds()));
}

void register_schema(const Schema& schema) {
  const std::scoped_lock lock(registered().mutex);
  auto& slot = registered().schemas[std::string(schema.kind())];
  if (slot == nullptr) slot = std::make_unique<Schema>(schema);
  if (&detail::rules_of(*slot) != &detail::rules_of(schema)) {
    detail::fail(Code::ambiguous, "another schema is already registered as ", schema.kind());
  }
}

std::vector<std::string> schema_kinds() {
  const std::scoped_lock lock(registered().mutex);
  std::vector<std::string> kinds;
  for (const auto& entry : shipped()) kinds.push_back(entry.first);
  for (const auto& entry : registered().schemas) {
    if (!shipped().contains(entry.first)) kinds.push_back(entry.first);
  }
  std::ranges::sort(kinds);
  return kinds;
}

}  // namespace optstate
