// The C++ side of the Python tests. It loads a run, steps it, and saves it again.
//
//   interop_driver KIND MODEL OPTIMIZER OUT STEPS [--mode N] [--key PATH] [--by-position]
//
// MODEL is a dict of tensors, which become the parameters in reverse order unless they are matched
// by position. OPTIMIZER may be "-". OUT gets {"model", "optimizer", "flat", "sections"}, and
// by position OUT.archive gets what torch::save writes. The loss is the one in
// tests/common.py.
#include <torch/torch.h>

#include <iostream>

#include <optstate/schemas/adam8bit.hpp>
#include <optstate/schemas/kron.hpp>
#include <optstate/schemas/lion.hpp>
#include <optstate/schemas/normuon.hpp>
#include <optstate/schemas/rowwiseadagrad.hpp>
#include <optstate/schemas/sam.hpp>
#include <optstate/schemas/sm3.hpp>

#include "optimizers/adafactor.hpp"
#include "optimizers/lookahead.hpp"
#include "optimizers/muon.hpp"
#include "optimizers/soap.hpp"
#include "prodigy.hpp"
#include "schedule_free.hpp"

namespace {

namespace t = torch::optim;
using Params = std::vector<at::Tensor>;

// Holds another package's state, to prove its schema; it never steps.
template <class S>
struct Carrier : optstate::Optimizer<S> {
  using optstate::Optimizer<S>::Optimizer;
};

struct Kron : Carrier<optstate::schemas::kron::Kron> {
  using Carrier::Carrier;
  void initialize(const at::Tensor& /*param*/, const Group& /*group*/, State& /*state*/) override {}
};

std::unique_ptr<t::Optimizer> make_optimizer(const std::string& kind, const Params& params) {
  if (kind == "sgd") return std::make_unique<t::SGD>(params, 1.0);
  if (kind == "adam") return std::make_unique<t::Adam>(params);
  if (kind == "adamw") return std::make_unique<t::AdamW>(params);
  if (kind == "adagrad") return std::make_unique<t::Adagrad>(params);
  if (kind == "rmsprop") return std::make_unique<t::RMSprop>(params);
  if (kind == "lbfgs") return std::make_unique<t::LBFGS>(params);
  if (kind == "adafactor") return std::make_unique<examples::Adafactor>(params);
  if (kind == "muon") return std::make_unique<examples::Muon>(params);
  namespace s = optstate::schemas;
  if (kind == "lion") return std::make_unique<Carrier<s::lion::Lion>>(params);
  if (kind == "adam8bit") return std::make_unique<Carrier<s::adam8bit::Adam8bit>>(params);
  if (kind == "rowwiseadagrad")
    return std::make_unique<Carrier<s::rowwiseadagrad::RowWiseAdagrad>>(params);
  if (kind == "prodigy") return std::make_unique<Carrier<examples::prodigy::Prodigy>>(params);
  if (kind == "schedule_free")
    return std::make_unique<Carrier<examples::schedule_free::ScheduleFree>>(params);
  if (kind == "soap") return std::make_unique<examples::Soap>(params);
  if (kind.starts_with("lookahead-"))
    return std::make_unique<examples::Lookahead>(make_optimizer(kind.substr(10), params));
  if (kind.starts_with("sam-"))
    return std::make_unique<Carrier<s::sam::SAM>>(make_optimizer(kind.substr(4), params));
  if (kind == "kron") return std::make_unique<Kron>(params);
  if (kind == "sm3") return std::make_unique<Carrier<s::sm3::SM3>>(params);
  if (kind == "normuon") return std::make_unique<Carrier<s::normuon::NorMuon>>(params);
  throw std::invalid_argument("unknown kind " + kind);
}

optstate::Value flat_or_none(const optstate::Keyed& optimizer, optstate::FlatLayout layout) {
  try {
    optstate::Map map;
    for (const auto& [key, value] : flatten(optimizer.state_dict(), optimizer.schema(), layout))
      map[key] = value;
    return map;
  } catch (const optstate::Error&) {
    return {};
  }
}

void run(const std::vector<std::string>& arguments) {
  optstate::LoadOptions options;
  for (std::size_t i = 6; i < arguments.size(); ++i) {
    if (arguments[i] == "--mode")
      options.mode = static_cast<optstate::LoadMode>(std::stoi(arguments.at(++i)));
    if (arguments[i] == "--key") options.key = arguments.at(++i);
    if (arguments[i] == "--by-position") options.by_position = true;
  }
  optstate::Dict<at::Tensor> model;
  optstate::Checkpoint().add("model", model).load_entry(arguments.at(2), "model");
  Params params;
  for (auto& [name, tensor] : model) params.push_back(tensor.requires_grad_());
  if (!options.by_position && arguments[1] != "lbfgs" && arguments.at(3) != "-")
    std::ranges::reverse(params);
  const std::unique_ptr<t::Optimizer> optimizer = make_optimizer(arguments[1], params);
  optstate::Keyed keyed = optstate::keyed(*optimizer, model);
  if (arguments.at(3) != "-") std::cout << optstate::load(arguments[3], keyed, options) << '\n';

  for (int step = std::stoi(arguments.at(5)); step > 0; --step) {
    optimizer->step([&] {
      optimizer->zero_grad();
      at::Tensor loss;
      for (const auto& [name, p] : model) {
        const at::Tensor term = ((p - 1).square().square() + p.sin()).sum();
        loss = loss.defined() ? loss + term : term;
      }
      loss.backward();
      return loss;
    });
  }
  optstate::Value flat = flat_or_none(keyed, optstate::FlatLayout::by_param);
  optstate::Value sections = flat_or_none(keyed, optstate::FlatLayout::by_section);
  optstate::Checkpoint()
      .add("model", model)
      .add("optimizer", keyed)
      .add("flat", flat)
      .add("sections", sections)
      .save(arguments[4]);
  if (options.by_position) torch::save(*optimizer, arguments[4] + ".archive");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
