// SOAP (Vyas and others, 2024), which is Adam in the eigenbasis of Shampoo's preconditioner. It
// continues a run of pytorch_optimizer's class, on the shipped schema.
#pragma once

#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/tensordot.h>

#include <cmath>
#include <optstate/schemas/soap.hpp>

namespace examples {

struct Soap : optstate::Optimizer<optstate::schemas::soap::Soap> {
  using Optimizer::Optimizer;

  void begin_group(Group& group) override { ++group.step; }

  void initialize(const at::Tensor& param, const Group& group, State& state) override {
    TORCH_CHECK(param.grad().defined(), "SOAP finds its basis from the first gradient");
    accumulate(param.grad(), group, state);
    for (std::size_t i = 0; i < state.GG.size(); ++i) {
      const at::Tensor& covariance = state.GG[i];
      if (!covariance.defined()) continue;
      const at::Tensor damping = at::eye(covariance.size(0), covariance.options()) * 1e-30;
      state.Q[i] = std::get<1>(at::linalg_eigh(covariance + damping)).flip(1);
    }
    refresh_basis(group, state);
  }

  void update(const at::Tensor& param, const Group& group, State& state) override {
    if (group.step == 1) return;  // The first gradient only finds the basis.
    const auto updates = static_cast<double>(group.step - 1);
    const double correction =
        std::sqrt(1 - std::pow(group.beta2, updates)) / (1 - std::pow(group.beta1, updates));
    const at::Tensor grad = global().maximize ? -param.grad() : param.grad();

    state.exp_avg.lerp_(grad, 1 - group.beta1);
    state.exp_avg_sq.lerp_(rotated(grad, group, state, kInto).square(), 1 - group.beta2);
    const at::Tensor adam =
        rotated(state.exp_avg, group, state, kInto) / (state.exp_avg_sq.sqrt() + group.eps);
    at::Tensor direction = rotated(adam, group, state, kOutOf);
    if (group.normalize_gradient) direction /= direction.square().mean().sqrt() + group.eps;
    param.add_(direction, -group.lr * (group.correct_bias ? correction : 1));
    param.mul_(1 - (group.weight_decay * group.lr));

    accumulate(grad, group, state);
    refresh_basis(group, state);
  }

 private:
  enum Way : std::uint8_t { kInto, kOutOf };

  // Applies `change` to the tensor as it has one dimension for each factor.
  template <class Change>
  at::Tensor by_factors(const at::Tensor& tensor, const Group& group, const Change& change) const {
    if (!group.merge_dims || tensor.dim() == 1) return change(tensor);
    const bool moves_channels =
        tensor.dim() == 4 &&
        global().data_format == optstate::schemas::soap::DataFormat::channels_last;
    const at::Tensor ordered = moves_channels ? tensor.movedim(3, 1) : tensor;
    std::vector<std::int64_t> sizes = {1};
    for (const std::int64_t size : ordered.sizes()) {
      if (sizes.back() * size > group.max_precondition_dim) sizes.push_back(1);
      sizes.back() *= size;
    }
    const at::Tensor changed = change(ordered.reshape(sizes)).reshape(ordered.sizes());
    return moves_channels ? changed.movedim(1, 3) : changed;
  }

  at::Tensor rotated(const at::Tensor& tensor, const Group& group, const State& state,
                     Way way) const {
    return by_factors(tensor, group, [&](at::Tensor turning) {
      for (const at::Tensor& basis : state.Q)
        turning = basis.defined() ? at::tensordot(turning, basis, 0, way) : turning.movedim(0, -1);
      return turning;
    });
  }

  void accumulate(const at::Tensor& grad, const Group& group, State& state) const {
    by_factors(grad, group, [&](const at::Tensor& shaped) {
      for (std::int64_t dim = 0; dim < shaped.dim(); ++dim) {
        std::vector<std::int64_t> others;
        for (std::int64_t other = 0; other < shaped.dim(); ++other) {
          if (other != dim) others.push_back(other);
        }
        if (state.GG[dim].defined())
          state.GG[dim].lerp_(at::tensordot(shaped, shaped, others, others),
                              1 - state.shampoo_beta);
      }
      return shaped;
    });
  }

  // One power iteration, after which the second moment follows the eigenvalues' new order.
  void refresh_basis(const Group& group, State& state) const {
    if (group.step <= 1 || (group.step - 1) % state.precondition_frequency != 0) return;
    state.exp_avg_sq = by_factors(state.exp_avg_sq, group, [&](at::Tensor moment) {
      for (std::int64_t dim = 0; dim < std::ssize(state.Q); ++dim) {
        at::Tensor& basis = state.Q[dim];
        if (!basis.defined()) continue;
        const at::Tensor stretched = state.GG[dim].mm(basis);
        const at::Tensor order = (basis * stretched).sum(0).argsort(-1, /*descending=*/true);
        moment = moment.index_select(dim, order);
        basis = std::get<0>(at::linalg_qr(stretched.index_select(1, order).to(at::kFloat)))
                    .to(basis.scalar_type());
      }
      return moment;
    });
  }
};

}  // namespace examples
