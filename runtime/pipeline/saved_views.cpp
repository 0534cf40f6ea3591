#include "pipeline/saved_views.hpp"

#include <algorithm>

#include "formats/layouts/python_layout.hpp"
#include "schema/identity.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

bool is_strided_in_file(const Value& tensor) {
  return tensor.is<Stored>() && !tensor.as<Stored>()->sparse;
}

// The same for the keys 0 and "0", since DCP turns one into the other.
std::string name_of_place(const Trail& trail) {
  std::string name;
  for (const Step& step : trail.path()) name += "/" + key_text(step.key);
  return name;
}

// The bytes between a tensor's first element and the end of its last.
struct Reach {
  const Value* tensor;
  std::uint64_t start;
  std::uint64_t end;
  bool has_gaps;
};

// Each comes after any that it lies in.
std::vector<Reach> reaches_in(const Entry& entry) {
  std::vector<Reach> reaches;
  visit_tensors(entry, [&](const Trail&, const Value& tensor) {
    if (tensor.is<Stored>() ? !tensor.as<Stored>()->payload || tensor.as<Stored>()->sparse
                            : !is_plain_dense(tensor.as<at::Tensor>()))
      return;
    const TensorInfo info = *info_of(tensor);
    const std::uint64_t start = address_of(tensor);
    const std::uint64_t span = checked_byte_span(info.dtype, info.shape, strides_of(tensor));
    if (span > 0)
      reaches.push_back({&tensor, start, start + span, !is_dense(info.shape, strides_of(tensor))});
  });
  std::ranges::stable_sort(reaches, [](const Reach& a, const Reach& b) {
    return std::tie(a.start, b.end, a.has_gaps) < std::tie(b.start, a.end, b.has_gaps);
  });
  return reaches;
}

// By a view's path: its base's path, the offset in bytes from that, and its strides.
Map views_in(const Entry& entry) {
  // PyTorch's own optimizers keep none, and have the most tensors to search.
  if (const auto* table = std::get_if<StateTable>(&entry); table && is_shipped(table->kind))
    return {};
  const std::vector<Reach> reaches = reaches_in(entry);
  std::vector<std::pair<const Reach*, const Reach*>> pairs;
  const Reach* base = nullptr;
  for (const Reach& reach : reaches) {
    if (base != nullptr && reach.end <= base->end) {
      if (!same_source(*reach.tensor, *base->tensor)) pairs.emplace_back(&reach, base);
    } else if (!reach.has_gaps) {
      base = &reach;
    }
  }
  if (pairs.empty()) return {};
  std::unordered_map<const Value*, std::string> paths;
  visit_tensors(entry, [&](const Trail& trail, const Value& tensor) {
    paths[&tensor] = name_of_place(trail);
  });
  Map views;
  for (const auto& [view, its_base] : pairs) {
    const at::IntArrayRef strides = strides_of(*view->tensor);
    views[paths.at(view->tensor)] =
        Tuple{paths.at(its_base->tensor), static_cast<std::int64_t>(view->start - its_base->start),
              List(strides.begin(), strides.end())};
  }
  return views;
}

at::Tensor part_of(const at::Tensor& base, const at::Tensor& like, std::int64_t offset,
                   at::IntArrayRef strides) {
  const std::int64_t start = (base.storage_offset() * base.element_size()) + offset;
  if (start % like.element_size() != 0) return {};
  return tensor_over(base.storage(), like.scalar_type(), like.sizes(), strides,
                     start / like.element_size());
}

// `copy` itself, unless the base has the same values in that place.
at::Tensor as_view_of(const at::Tensor& base, const at::Tensor& copy, std::int64_t offset,
                      at::IntArrayRef strides) {
  if (!base.is_non_overlapping_and_dense() || offset < 0 || std::ssize(strides) != copy.dim() ||
      offset + checked_byte_span(copy.scalar_type(), copy.sizes(), strides) > base.nbytes())
    return copy;
  const at::Tensor view = part_of(base, copy, offset, strides);
  return view.defined() && Value(view) == Value(copy) ? view : copy;
}

}  // namespace

void record_views(Entry& entry) {
  if (Map views = views_in(entry); !views.empty()) put_record(entry, kViewsKey, std::move(views));
}

bool SavedViews::take_from(Entry& entry) {
  const Value recorded = take_record(entry, kViewsKey);
  const Map views = recorded.is<None>() ? views_in(entry) : recorded.as<Map>();
  if (views.empty()) return false;
  Dict<Value> by_path;
  visit_tensors(entry, [&](const Trail& trail, const Value& tensor) {
    if (is_strided_in_file(tensor)) by_path.insert(name_of_place(trail), tensor);
  });
  for (const auto& [path, record] : views) {
    const std::vector<Value>* const fields = items_of(record);
    if (fields == nullptr || fields->size() != 3)
      fail(Code::bad_format, kViewsKey, " has no base, offset and strides for ", key_text(path));
    const Value* const source = by_path.find(key_text(path));
    const Value* const base = by_path.find((*fields)[0].as<std::string>());
    if (source == nullptr || base == nullptr) continue;
    View view{*source, (*fields)[1].as<std::int64_t>()};
    for (const Value& stride : (*fields)[2].as<List>())
      view.strides.push_back(stride.as<std::int64_t>());
    add(*base, std::move(view));
  }
  return true;
}

void SavedViews::add(const Value& base, View view) {
  if (!has(base)) {
    by_address_.emplace(address_of(base), Place{families_.size(), 0});
    families_.push_back({{View{base}}});
  }
  const auto [family, base_member] = *find(base);
  if (base_member != 0 || has(view.source)) return;
  by_address_.emplace(address_of(view.source), Place{family, families_[family].members.size()});
  families_[family].members.push_back(std::move(view));
}

const SavedViews::Place* SavedViews::find(const Value& source) const {
  if (families_.empty() || !is_strided_in_file(source)) return nullptr;
  for (auto [each, end] = by_address_.equal_range(address_of(source)); each != end; ++each) {
    const Place& place = each->second;
    if (same_source(families_[place.family].members[place.member].source, source)) return &place;
  }
  return nullptr;
}

at::Tensor SavedViews::restored(const Value& source, const Read& read) {
  const Place place = *find(source);
  Family& family = families_[place.family];
  if (family.tensors.empty()) {
    std::vector<Value> tensors(family.members.size());
    std::ranges::transform(family.members, tensors.begin(), &View::source);
    read(tensors);
    for (std::size_t i = 1; i < tensors.size(); ++i)
      tensors[i] = as_view_of(tensors[0].as<at::Tensor>(), tensors[i].as<at::Tensor>(),
                              family.members[i].offset, family.members[i].strides);
    family.tensors = std::move(tensors);
  }
  return family.tensors[place.member].as<at::Tensor>();
}

void SavedViews::keep_live(const Value& source, const at::Tensor& live) {
  const TensorInfo info = *info_of(source);
  if (!is_plain_dense(live) || live.sizes() != info.shape || live.scalar_type() != info.dtype)
    return;
  const Place place = *find(source);
  if (place.member != 0) {
    std::erase_if(by_address_,
                  [&](const auto& each) { return each.second.family == place.family; });
  } else if (same_layout(info.shape, live.strides(), strides_of(source))) {
    families_[place.family].live_base = live;
  }
}

at::Tensor SavedViews::part_of_live_base(const Value& source) const {
  const Place* const place = find(source);
  if (place == nullptr || place->member == 0) return {};
  const Family& family = families_[place->family];
  if (!family.live_base.defined() || family.tensors.empty()) return {};
  const auto& view = family.tensors[place->member].as<at::Tensor>();
  if (!view.is_alias_of(family.tensors.front().as<at::Tensor>())) return {};
  return part_of(family.live_base, view, family.members[place->member].offset, view.strides());
}

}  // namespace optstate::detail
