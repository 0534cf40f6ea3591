#include "schema/conform.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "schema/check_tensor.hpp"
#include "schema/initial.hpp"
#include "schema/wire.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class Conformer {
 public:
  Conformer(const at::Tensor& param, const Leniency& leniency, Findings& findings)
      : param_(param), leniency_(leniency), findings_(findings) {}

  void record(const TableRules& table, const Cells& wire, Question question, const Trail& trail,
              Record& out) {
    const Seen self(out);
    question.self = &self;
    const std::size_t earlier_problems = findings_.problems.size();
    WireReader reader(wire, trail, findings_.problems);
    for (const FieldRules& first : table.fields) {
      if (first.alternatives.empty()) continue;
      const std::size_t earlier_doubts = doubts_ + findings_.problems.size();
      const Value* const found = reader.take(table, first);
      at_field(first, trail, [&](const Trail& here) {
        const FieldRules& field = choose(table, first, found, question, here);
        read_field(field, found, question, here, out[field.slot]);
      });
      if (doubts_ + findings_.problems.size() > earlier_doubts)
        out.in_doubt.insert(out.in_doubt.end(), first.alternatives.begin(),
                            first.alternatives.end());
    }
    reader.take_rest(table, out.extra);
    if (applies_rules())
      run_checks(table, question, trail, findings_.problems.size() == earlier_problems);
    for (const FieldRules& field : table.fields) {
      if (!field.spec.deprecated || !leniency_.drops_deprecated ||
          !std::exchange(out[field.slot], {}))
        continue;
      findings_.notes.push_back(
          {.path = (trail / field.spec.name).path(), .message = "is deprecated, and is dropped"});
    }
  }

 private:
  bool applies_rules() const { return !leniency_.types_only && !leftover_; }

  // Runs `body`, and reports what it throws at `here`.
  template <class Body>
  void attempt(const Trail& here, Body body) {
    try {
      body();
    } catch (const Error& error) {
      for (Problem problem : error.problems()) {
        problem.path = here.path();
        findings_.problems.push_back(std::move(problem));
      }
    }
  }

  template <class Body>
  void at_steps(std::span<const expression::WireStep> steps, const Trail& trail, Body& body) {
    if (steps.empty()) return attempt(trail, [&] { body(trail); });
    const auto& [index, subkey] = steps.front();
    at_steps(steps.subspan(1), index ? trail / *index : trail / subkey, body);
  }

  template <class Body>
  void at_field(const FieldRules& field, const Trail& trail, Body body) {
    at_steps(field.wire.path, field.wire.key.empty() ? trail : trail / field.wire.key, body);
  }

  // Nothing where the condition cannot be evaluated: the field may then be there or not.
  std::optional<bool> is_wanted(const FieldRules& field, const Question& question) const {
    if (!field.when) return true;
    if (!applies_rules() || !question.can_answer(*field.when)) return std::nullopt;
    return question.holds(*field.when);
  }

  // The first alternative that is wanted and fits; failing that, the one whose problems say most.
  const FieldRules& choose(const TableRules& table, const FieldRules& first, const Value* found,
                           const Question& question, const Trail& here) const {
    if (first.alternatives.size() == 1) return table.fields[first.alternatives.front()];
    const FieldRules* first_wanted = nullptr;
    const FieldRules* first_leftover = nullptr;
    for (const std::size_t position : first.alternatives) {
      const FieldRules& field = table.fields[position];
      Findings trial;
      Conformer conformer(param_, leniency_, trial);
      conformer.leftover_ = leftover_;
      std::optional<Value> discarded;
      conformer.attempt(here,
                        [&] { conformer.read_field(field, found, question, here, discarded); });
      const bool fits = trial.problems.empty() && found != nullptr;
      if (is_wanted(field, question).value_or(true)) {
        if (fits) return field;
        if (first_wanted == nullptr) first_wanted = &field;
      } else if (fits && first_leftover == nullptr) {
        first_leftover = &field;
      }
    }
    if (first_wanted != nullptr) return *first_wanted;
    return first_leftover != nullptr ? *first_leftover : table.fields[first.alternatives.front()];
  }

  void read_field(const FieldRules& field, const Value* found, const Question& question,
                  const Trail& here, std::optional<Value>& out) {
    const FieldSpec& spec = field.spec;
    const std::optional<bool> wanted = is_wanted(field, question);
    // With no item, a list of numbered keys leaves no trace.
    static const Value no_items = List();
    const bool has_stand_in = spec.optional || spec.backfill || field.fallback;
    if (found == nullptr && wanted == true && !has_stand_in && field.is_numbered) found = &no_items;
    const bool is_none = found != nullptr && found->is<None>();
    const bool takes_none =
        spec.nullable || (spec.type == FieldType::any && spec.container == Container::none);
    const bool none_means_absent = field.when || spec.optional || spec.type == FieldType::tensor;
    if (is_none && takes_none) {
      out.emplace();
    } else if (found != nullptr && !(is_none && none_means_absent)) {
      const bool was_leftover = leftover_;
      if (wanted == false) {
        leftover_ = true;
        findings_.notes.push_back(
            {.path = here.path(),
             .message = c10::str("is kept, though it is not needed unless ", field.when->text)});
      }
      attempt(here, [&] { out.emplace(contents(field, *found, question, here)); });
      leftover_ = was_leftover;
    } else if (!wanted) {
      doubts_ += applies_rules() ? 1 : 0;
    } else if (*wanted && !spec.optional) {
      out = in_place_of_absent(field, is_none, question, here);
    }
  }

  std::optional<Value> in_place_of_absent(const FieldRules& field, bool is_none,
                                          const Question& question, const Trail& here) {
    if (field.fallback && !(field.spec.backfill && field.init)) {
      if (leniency_.notes_defaults)
        findings_.notes.push_back(
            {.path = here.path(),
             .message = "is absent, and takes its default, " + to_string(*field.fallback)});
      return field.fallback;
    }
    if (field.spec.backfill) {
      const bool is_derived = field.init && !field.init->reads.self.empty();
      findings_.notes.push_back(
          {.path = here.path(),
           .message = is_derived ? c10::str("is absent, and is computed as ", field.init->text)
                                 : "is absent, and starts afresh"});
      if (param_.defined() || !question.in->is_of_state()) {
        if (std::optional<Value> made = backfilled(field, question, param_, leniency_.read))
          return made;
      }
    } else if (is_none && leniency_.allow_pending) {
      return std::nullopt;
    } else if (!leniency_.types_only) {
      raise({.code = Code::missing,
             .message = field.when ? c10::str("is missing, but is needed since ", field.when->text)
                                   : "is missing"});
    }
    ++doubts_;
    return std::nullopt;
  }

  Value contents(const FieldRules& field, const Value& value, Question question,
                 const Trail& here) {
    if (field.spec.container == Container::none) return item(field, value, question, here);
    if (field.spec.container == Container::list) return list(field, value, question, here);
    const bool named = field.spec.container == Container::string_map;
    Map entries;
    for (const auto& entry : value.as<Map>()) {
      attempt(here / entry.first, [&] {
        if (entry.first.is_name() != named) {
          fail(Code::wrong_type, "has a key that is not ", named ? "a string" : "an integer");
        }
        entries.insert(entry.first, item(field, entry.second, question, here / entry.first));
      });
    }
    return entries;
  }

  Value list(const FieldRules& field, const Value& value, const Question& question,
             const Trail& here) {
    const std::vector<Value>& items = value.is<Tuple>() ? *items_of(value) : value.as<List>();
    List out(items.begin(), items.end());
    if (field.length && applies_rules() && question.can_answer(*field.length)) {
      const auto length =
          std::max<std::int64_t>(question.value(*field.length).as<std::int64_t>(), 0);
      const bool may_end_unseen =
          field.is_numbered && !field.spec.null_items.empty() && length <= kMostNumberedKeys;
      if (may_end_unseen && length > std::ssize(out)) out.resize(length);
      if (length != std::ssize(out))
        raise(mismatch(Code::wrong_shape, {}, "has length", std::to_string(out.size()),
                       std::to_string(length)));
    }
    for (std::int64_t i = 0; i < std::ssize(out); ++i) {
      attempt(here / i, [&] {
        const Value given = std::exchange(out[i], {});
        require_due(field, given, question.at_item(i));
        out[i] = item(field, given, question.at_item(i), here / i);
      });
    }
    return out;
  }

  static bool is_gap(const FieldRules& field, const Value& item) {
    return !field.spec.null_items.empty() && (item.is<None>() || item == null_item(field));
  }

  // Unlike a field that is left over, an item that is there is one that the optimizer uses.
  void require_due(const FieldRules& field, const Value& item, const Question& question) const {
    if (!field.item_when || !applies_rules() || !question.can_answer(*field.item_when)) return;
    const bool is_due = question.holds(*field.item_when);
    if (is_due && is_gap(field, item))
      fail(Code::missing, "is missing, but is needed since ", field.item_when->text);
    if (!is_due && !is_gap(field, item))
      fail(Code::unexpected, "is there, but must be missing unless ", field.item_when->text);
  }

  Value item(const FieldRules& field, const Value& value, const Question& question,
             const Trail& here) {
    using Range = std::numeric_limits<std::int64_t>;
    const FieldSpec& spec = field.spec;
    if (is_gap(field, value)) return {};
    switch (spec.type) {
      case FieldType::boolean: return value == 0 || value == 1 ? value == 1 : value.as<bool>();
      case FieldType::integer:
        return to_integer(value, spec.counter ? 0 : Range::min(), Range::max());
      case FieldType::real: return to_real(value);
      case FieldType::string:
        if (!field.choices.empty()) to_choice(value, field.choices);
        return value.as<std::string>();
      case FieldType::dtype: return dtype_object(to_dtype(value));
      case FieldType::tensor:
        return check_tensor(field, value, question, here, leniency_, leftover_, findings_);
      case FieldType::table: {
        Record nested = field.table.blank();
        const Map holder = field.table.is_tuple ? Map{{"", value}} : Map();
        record(field.table, field.table.is_tuple ? holder : value.as<Map>(), question, here,
               nested);
        return std::move(nested).by_name();
      }
      case FieldType::object:
        if (value.as<Object>(); !rule::is_object(value, spec.class_name)) {
          raise(
              mismatch(Code::wrong_type, {}, "is", to_string(value), std::string(spec.class_name)));
        }
        return value;
      case FieldType::any: break;
    }
    return value;
  }

  // A schedule that decays to zero may end a rounding error below it, and training goes on. A
  // learning rate is often computed in single precision.
  static bool holds_but_for_rounding(const FieldRules& field, Question question) {
    const auto* const number = question.self->record()[field.slot]->get_if<double>();
    const double tolerance = field.spec.name == "lr" ? 1e-7 : 1e-12;
    if (number == nullptr || !(std::abs(*number) < tolerance)) return false;
    Record rounded = question.self->record();
    rounded[field.slot] = 0.0;
    const Seen self(rounded);
    question.self = &self;
    return question.holds(*field.check);
  }

  // A check that cannot be evaluated is reported only if no other problem explains why.
  void run_checks(const TableRules& table, const Question& question, const Trail& trail,
                  bool complete) {
    for (const FieldRules& field : table.fields) {
      if (!field.check || !question.can_answer(*field.check)) continue;
      const std::optional<Value>& value = question.self->record()[field.slot];
      if (!value || value->is<None>()) continue;
      at_field(field, trail, [&](const Trail& here) {
        try {
          if (is_wanted(field, question) == false || question.holds(*field.check) ||
              holds_but_for_rounding(field, question))
            return;
        } catch (const Error&) {
          if (complete) throw;
          return;
        }
        findings_.problems.push_back(mismatch(Code::bad_value, here.path(), "is", to_string(*value),
                                              std::string(field.check->text)));
      });
    }
  }

  const at::Tensor& param_;
  const Leniency& leniency_;
  Findings& findings_;
  bool leftover_ = false;   // Inside a field whose condition is false.
  std::size_t doubts_ = 0;  // Fields that are absent, and that might have been there.
};

}  // namespace

bool rule::is_object(const Value& value, std::string_view class_name) {
  const Object* const object = value.get_if<Object>();
  return object != nullptr && (class_name.empty() || object->name == class_name ||
                               object->module + "." + object->name == class_name);
}

void conform(const TableRules& table, const Cells& wire, Case& in, const at::Tensor& param,
             const Trail& trail, const Leniency& leniency, Findings& findings, Record& out) {
  Conformer(param, leniency, findings).record(table, wire, {&in}, trail, out);
}

}  // namespace optstate::detail
