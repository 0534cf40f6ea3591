// Asking rules. Most depend only on a parameter's group, shape and dtype, and a model has few
// distinct cases of those, so each case keeps its answers.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "schema/rules.hpp"
#include "state/interner.hpp"
#include "state/tensor_info.hpp"

namespace optstate::detail {

class Case {
 public:
  /// The records are borrowed. Whatever is null or absent is unknown.
  explicit Case(const Seen* global = nullptr, const Seen* group = nullptr,
                const std::optional<TensorInfo>& param = {}, const Totals& params = {});
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;

  const TensorInfo* param() const { return scope_.param; }
  /// The name is borrowed, and may be null. Answers that depend on it are not kept.
  Case& named(const std::string* name) {
    scope_.name = name;
    return *this;
  }
  /// As opposed to a case of options or of optimizer-wide state.
  bool is_of_state() const { return is_of_state_; }

 private:
  friend class Cases;
  friend struct Question;

  bool is_of_state_ = false;
  Scope scope_;
  rule::Shapes like_param_ = rule::Shapes(1);
  rule::Dtypes dtype_of_param_ = rule::Dtypes(1);
  TensorInfo param_{};
  std::vector<std::unique_ptr<Answer>> answers_;  // By the rule's number.
};

/// Where a rule is asked: in a case, beside the other fields of its table, and at an item of a
/// list. Each function throws Error where the rule has no value, such as for a division by zero.
struct Question {
  Case* in = nullptr;
  const Seen* self = nullptr;
  std::int64_t index = 0;
  std::int64_t outer = 0;

  Question at_item(std::int64_t item) const { return {in, self, item, index}; }

  /// Whether all that the rule reads is known, and none of it is in doubt.
  bool can_answer(const Rule& rule) const;

  bool holds(const Rule& rule) const { return value(rule).as<bool>(); }
  /// Each is valid until the same rule is asked again.
  const Value& value(const Rule& rule) const { return std::get<Value>(answer(rule)); }
  /// For a rule that computes a tensor.
  at::Tensor tensor(const Rule& rule, const rule::NewTensor& made) const {
    return std::get<Value>(evaluate(rule, &made)).as<at::Tensor>();
  }
  /// The parameter's own where the field has no rule, and any where there is no answer.
  const rule::Shapes& shapes(const FieldRules& field) const;
  const rule::Dtypes& dtypes(const FieldRules& field) const;

 private:
  const Answer& answer(const Rule& rule) const;
  Answer evaluate(const Rule& rule, const rule::NewTensor* made) const;
};

/// The options of one optimizer, and the cases of its parameters.
class Cases {
 public:
  explicit Cases(Record global) : global_(std::move(global)) {}
  Cases(const Cases&) = delete;
  Cases& operator=(const Cases&) = delete;

  void add_group(Record options);
  std::size_t group_count() const { return groups_.size(); }
  const Record& global() const { return global_; }
  const Record& group(std::size_t number) const { return groups_[number]; }

  /// Set this before the first parameter's case.
  Totals totals;

  Case& of_options() { return options_; }
  /// A group past the last is unknown. The name is borrowed, and holds until the next call.
  Case& of(std::size_t group, const std::optional<TensorInfo>& param, const std::string* name);

 private:
  Record global_;
  Seen seen_global_{global_};
  Case options_{&seen_global_};
  std::deque<Record> groups_;
  std::deque<Seen> seen_groups_;
  std::deque<Case> cases_;
  Interner known_;
};

}  // namespace optstate::detail
