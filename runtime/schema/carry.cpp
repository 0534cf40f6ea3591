// Rules are arbitrary expressions, so what follows a dimension is found by trying other sizes.
#include "schema/carry.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <map>

#include "expression/expression.hpp"
#include "schema/initial.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

const void* identity_of_tensor(const Value& tensor) {
  if (const auto* stored = tensor.get_if<Stored>()) return stored->get();
  return tensor.as<at::Tensor>().unsafeGetTensorImpl();
}

class FollowerFinder {
 public:
  FollowerFinder(const Resizing& change, Cases& cases) : change_(change), cases_(cases) {
    trials_.push_back({c10::DimVector(change.old_shape), kFollowsNoDim});
    for (const std::int64_t dim : change.dims) {
      const std::int64_t larger = std::max(change.old_shape[dim], change.new_param.size(dim));
      for (const std::int64_t size : {change.new_param.size(dim), larger + 1, larger + 65'537})
        trials_.emplace_back(c10::DimVector(change.old_shape), dim).shape[dim] = size;
    }
  }

  void record(const TableRules& table, const Record& fields, const Question& place,
              const Trail& trail) {
    // A rule may read the shapes of the fields above it, so each trial has its own.
    std::vector<Record> records(trials_.size(), fields);
    for (const FieldRules& field : table.fields) {
      if (fields[field.slot])
        contents(field, *fields[field.slot], records, place, trail / field.wire.key);
    }
    for (const auto& [key, value] : fields.extra) undeclared(value, trail / key);
  }

  std::map<const void*, Follower> followers;
  Problems problems;

 private:
  struct Trial {
    Trial(c10::DimVector sizes, std::int64_t varied) : shape(std::move(sizes)), dim(varied) {}
    c10::DimVector shape;
    std::int64_t dim;
  };

  void contents(const FieldRules& field, const Value& value, std::vector<Record>& records,
                const Question& place, const Trail& trail) {
    const auto item = [&](const Value& each, const Question& at, const Trail& here) {
      if (field.spec.type == FieldType::table && each.is<Map>()) {
        record(field.table, Record(*field.table.spec, each.as<Map>()), at, here);
      } else if (field.spec.type == FieldType::tensor && info_of(each)) {
        declared(field, each, records, at, here);
      } else {
        undeclared(each, here);
      }
    };
    if (field.spec.container == Container::none) return item(value, place, trail);
    if (const std::vector<Value>* items = items_of(value)) {
      for (std::int64_t i = 0; i < std::ssize(*items); ++i)
        item((*items)[i], place.at_item(i), trail / i);
    } else if (const auto* entries = value.get_if<Map>()) {
      for (const auto& [key, each] : *entries) item(each, place, trail / key);
    }
  }

  void refuse(const Trail& trail, const std::string& why) {
    problems.push_back({.code = Code::unsupported,
                        .path = trail.path(),
                        .message = "cannot follow its parameter: " + why});
  }

  void add(const Value& tensor, c10::DimVector dims, const Value& fill, const Trail& trail) {
    if (std::ranges::count(dims, kFollowsNoDim) == std::ssize(dims)) return;
    if (info_of(tensor)->sparse) return refuse(trail, "it is sparse");
    followers.emplace(identity_of_tensor(tensor), Follower{tensor, std::move(dims), fill});
  }

  // With no rule, what has the parameter's shape follows, and scalars stay.
  void undeclared(const Value& value, const Trail& trail, const Value& fill = 0) {
    visit_tensors(value, trail, [&](const Trail& here, const Value& tensor) {
      const TensorInfo info = *info_of(tensor);
      c10::DimVector dims(info.shape.size(), kFollowsNoDim);
      if (info.shape == change_.old_shape) {
        for (const std::int64_t dim : change_.dims) dims[dim] = dim;
        add(tensor, std::move(dims), fill, here);
      } else if (info.numel() != 1) {
        refuse(here, "it has shape " + shape_text(info.shape) +
                         ", and no rule says how that depends on " + shape_text(change_.old_shape));
      }
    });
  }

  void declared(const FieldRules& field, const Value& tensor, std::vector<Record>& records,
                const Question& place, const Trail& trail) {
    const auto question = [&](const TensorInfo& param, const Seen& self) {
      return Question{&cases_.of(0, param, &change_.name), &self, place.index, place.outer};
    };
    const TensorInfo info = *info_of(tensor);
    const at::ScalarType dtype = change_.new_param.scalar_type();
    std::vector<rule::Shapes> allowed;
    for (std::size_t i = 0; i < trials_.size(); ++i) {
      const Seen self(records[i]);
      try {
        allowed.push_back(question({dtype, trials_[i].shape}, self).shapes(field));
      } catch (const Error&) {  // The field is a leftover.
        return undeclared(tensor, trail);
      }
    }
    const Seen self(records[0]);
    Value fill = field.spec.initialize ? Value() : 0;
    if (field.init && field.init->reads.data) {
      fill = is_param(expression::parse(field.init->text)) ? change_.new_param : Value();
    } else if (field.init) {
      fill = question(info_of(change_.new_param), self).value(*field.init);
    }
    const auto is_exact = [&](const auto& shape) {
      return shape && info.shape == at::IntArrayRef(*shape);
    };
    const auto choice =
        static_cast<std::size_t>(std::ranges::find_if(allowed[0], is_exact) - allowed[0].begin());
    if (choice == allowed[0].size()) return undeclared(tensor, trail, fill);

    std::vector<rule::Shape> shapes;
    for (const rule::Shapes& each : allowed)
      shapes.push_back(choice < each.size() ? each[choice].value_or(rule::Shape()) : rule::Shape());
    const std::optional<c10::DimVector> dims = dims_from(shapes);
    if (!dims)
      return refuse(trail, c10::str("its shape, ", field.spec.shape,
                                    ", has no row for each of the parameter's"));
    const bool stays = std::ranges::count(*dims, kFollowsNoDim) == std::ssize(*dims);
    if (stays && field.init && !field.init->reads.data &&
        fill != question({dtype, change_.old_shape}, self).value(*field.init))
      return refuse(trail,
                    c10::str("it began as ", field.init->text, ", which the new size changes"));
    add(tensor, *dims, fill, trail);
    for (std::size_t i = 1; i < trials_.size() && field.spec.container == Container::none; ++i)
      records[i][field.slot] = at::Tensor(at::detail::empty_meta(shapes[i], info.dtype));
  }

  // In a dimension's trials, at most one of the tensor's sizes may change, and must equal it.
  std::optional<c10::DimVector> dims_from(const std::vector<rule::Shape>& shapes) const {
    c10::DimVector dims(shapes[0].size(), kFollowsNoDim);
    for (std::size_t i = 1; i < trials_.size(); ++i) {
      if (shapes[i].size() != dims.size()) return std::nullopt;
      for (std::size_t own = 0; own < dims.size(); ++own) {
        if (shapes[i][own] != shapes[0][own]) dims[own] = trials_[i].dim;
      }
    }
    for (std::size_t i = 0; i < trials_.size(); ++i) {
      for (std::size_t own = 0; own < dims.size(); ++own) {
        if (dims[own] != kFollowsNoDim && (shapes[i][own] != trials_[i].shape[dims[own]] ||
                                           std::ranges::count(dims, dims[own]) > 1))
          return std::nullopt;
      }
    }
    return dims;
  }

  const Resizing& change_;
  Cases& cases_;
  std::vector<Trial> trials_;  // The first is the old shape.
};

}  // namespace

const Value& Follower::fresh() const {
  if (fill.is<None>())
    fail(Code::unsupported,
         "its state cannot get fresh rows, since a tensor of it starts as a whole, from other "
         "tensors or in initialize()");
  return fill;
}

at::Tensor Follower::allocate(const at::Tensor& param, at::Device device) const {
  const TensorInfo info = *info_of(tensor);
  c10::DimVector shape(info.shape);
  for (std::size_t own = 0; own < dims.size(); ++own) {
    if (dims[own] != kFollowsNoDim) shape[own] = param.size(dims[own]);
  }
  return at::empty_strided(shape, strides_for({}, shape, param).value_or(row_major_strides(shape)),
                           at::TensorOptions(info.dtype).device(device));
}

Map carried_state(Map state, const Resizing& change,
                  const std::function<at::Tensor(const Follower&)>& move) {
  const SchemaRules& rules = rules_of(change.schema);
  if (rules.spec.ordered || rules.spec.first_param_only || rules.uses_totals)
    raise({.code = Code::unsupported,
           .path = {change.name},
           .message =
               c10::str("cannot change: ", rules.spec.kind, " state runs across all parameters")});
  Findings findings;
  Validator reader(change.schema, change.global, &change.options, {.types_only = true}, findings);
  reader.add_group(change.options);
  const Record& fields = reader.state({change.name, 0, 0}, state);
  if (!findings.problems.empty()) throw Error("", std::move(findings.problems));
  FollowerFinder finder(change, reader.cases);
  finder.record(rules.state, fields, {}, Trail(change.name));
  if (!finder.problems.empty()) throw Error("", std::move(finder.problems));
  std::map<const void*, at::Tensor> moved;
  for (const auto& [identity, follower] : finder.followers) moved.emplace(identity, move(follower));
  replace_tensors(state, [&](const Value& tensor) {
    const auto found = moved.find(identity_of_tensor(tensor));
    return found == moved.end() ? tensor : found->second;
  });
  return state;
}

}  // namespace optstate::detail
