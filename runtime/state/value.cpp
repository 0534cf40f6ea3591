#include "optstate/value.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <ostream>

#include "optstate/detail/convert.hpp"
#include "state/failure.hpp"
#include "state/tensor_info.hpp"
#include "state/walk.hpp"

namespace optstate {
namespace {

bool same_tensor(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_same(b)) return true;
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes() || a.layout() != b.layout()) {
    return false;
  }
  if (a.is_sparse()) {
    return same_tensor(a._indices(), b._indices()) && same_tensor(a._values(), b._values());
  }
  const auto is_run = [](const at::Tensor& t) {
    return t.is_contiguous() && detail::is_plain_dense(t) && !t.is_conj() && !t.is_neg();
  };
  if (!a.is_cpu() && a.device() == b.device() && is_run(a) && is_run(b)) {
    // Where they are, in parts, since equal() takes a byte for each that it compares.
    const auto parts = [](const at::Tensor& t) {
      return detail::tensor_over(t.storage(), at::kByte, {t.numel() * t.element_size()}, {1},
                                 t.storage_offset() * t.element_size())
          .split(16 << 20);
    };
    return std::ranges::equal(parts(a), parts(b), &at::Tensor::equal);
  }
  const auto packed = [](const at::Tensor& t) {
    return t.detach().resolve_conj().resolve_neg().cpu().contiguous();
  };
  return a.numel() == 0 ||
         std::memcmp(packed(a).const_data_ptr(), packed(b).const_data_ptr(), a.nbytes()) == 0;
}

bool same_object(const Object* a, const Object* b) {
  return a == b || (a != nullptr && b != nullptr && a->module == b->module && a->name == b->name &&
                    a->form == b->form && a->arguments == b->arguments && a->state == b->state &&
                    a->items == b->items && a->entries == b->entries);
}

std::string real_text(double number) {
  std::array<char, 32> buffer{};
  const bool plain = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(buffer.begin(),
                         std::to_chars(buffer.begin(), buffer.end(), number, format).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return "'" + detail::escaped(text.substr(0, kLongest)) + (text.size() > kLongest ? "...'" : "'");
}

template <class Range, class Format>
std::string joined(const Range& items, Format format) {
  constexpr std::size_t kMostItems = 12;
  std::string text;
  std::size_t count = 0;
  for (const auto& item : items) {
    if (count > 0) text += ", ";
    if (++count > kMostItems) return text + c10::str("... ", items.size(), " in all");
    text += format(item);
  }
  return text;
}

std::string items_text(const std::vector<Value>& items) {
  return joined(items, [](const Value& item) { return to_string(item); });
}

}  // namespace

Value::Value(at::Tensor tensor) noexcept
    : variant_(tensor.defined() ? Variant(std::move(tensor)) : Variant()) {}
Value::Value(Object object) : variant_(std::make_shared<const Object>(std::move(object))) {}
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value::~Value() = default;

// Both go through a temporary, since `other` may be a part of this value.
Value& Value::operator=(const Value& other) { return *this = Value(other); }
Value& Value::operator=(Value&& other) noexcept {
  if (auto* tensor = other.get_if<at::Tensor>(); tensor != nullptr && is<None>()) {
    variant_.emplace<at::Tensor>(std::move(*tensor));  // The usual case needs none.
    return *this;
  }
  Variant taken = std::move(other.variant_);
  variant_ = std::move(taken);
  return *this;
}

bool operator==(const Map& a, const Map& b) {
  return a.size() == b.size() && same_object(a.subclass.get(), b.subclass.get()) &&
         std::ranges::all_of(a, [&](const auto& entry) {
           const Value* const other = b.find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

bool operator==(const Value& a, const Value& b) {
  if (a.variant_.index() != b.variant_.index()) return false;
  return std::visit(
      [&]<class T>(const T& x) {
        const T& y = std::get<T>(b.variant_);
        if constexpr (std::same_as<T, double>) {
          return std::bit_cast<std::uint64_t>(x) == std::bit_cast<std::uint64_t>(y);
        } else if constexpr (std::same_as<T, Bytes>) {
          return x.data == y.data;
        } else if constexpr (std::same_as<T, at::Tensor>) {
          return same_tensor(x, y);
        } else if constexpr (std::same_as<T, std::shared_ptr<const Object>>) {
          return same_object(x.get(), y.get());
        } else {
          return x == y;
        }
      },
      a.variant_);
}

std::string to_string(const Value& value) {
  if (const auto info = detail::info_of(value)) {
    const Value number = detail::number_of(value);
    return c10::str(info->sparse ? "sparse " : "", detail::dtype_name(info->dtype), info->shape,
                    number.is<None>() ? "" : " = " + to_string(number));
  }
  if (const auto* flag = value.get_if<bool>()) return *flag ? "True" : "False";
  if (const auto* number = value.get_if<std::int64_t>()) return std::to_string(*number);
  if (const auto* number = value.get_if<double>()) return real_text(*number);
  if (const auto* text = value.get_if<std::string>()) return in_quotes(*text);
  if (const auto* bytes = value.get_if<Bytes>()) return detail::counted(bytes->data.size(), "byte");
  if (const auto* list = value.get_if<List>()) return "[" + items_text(*list) + "]";
  if (const auto* tuple = value.get_if<Tuple>()) {
    return "(" + items_text(*tuple) + (tuple->size() == 1 ? ",)" : ")");
  }
  if (const auto* map = value.get_if<Map>()) {
    const auto entry_text = [](const Map::value_type& entry) {
      const Key& key = entry.first;
      return (key.is_name() ? in_quotes(key.name()) : to_string(key)) + ": " +
             to_string(entry.second);
    };
    return "{" + joined(*map, entry_text) + "}";
  }
  if (const auto* object = value.get_if<Object>()) {
    std::string text = object->module + "." + object->name;
    // What says more is the class that PyTorch would rebuild, or what could not be read.
    for (const Value& argument : object->arguments) {
      const auto* const type = argument.get_if<Object>();
      if (text == "optstate.unsupported" && argument.is<std::string>())
        text = argument.as<std::string>();
      if (object->name.starts_with("_rebuild") && type && type->form == Object::Form::reference &&
          !type->name.starts_with('_'))
        text += " of " + type->module + "." + type->name;
    }
    return "<" + detail::escaped(text) + ">";
  }
  return "None";
}

std::ostream& operator<<(std::ostream& stream, const Value& value) {
  return stream << to_string(value);
}

namespace detail {

void throw_wrong_type(const Value& found, std::size_t wanted_alternative) {
  constexpr std::array kNames = {"None",     "a bool",   "an integer", "a float",
                                 "a string", "bytes",    "a tuple",    "a list",
                                 "a map",    "a tensor", "an object",  "a tensor"};
  raise(mismatch(Code::wrong_type, {}, "is", to_string(found), kNames.at(wanted_alternative)));
}

std::int64_t to_integer(const Value& value, std::int64_t lowest, std::int64_t highest) {
  const Value number = number_of(value);
  const auto* const real = number.get_if<double>();
  const bool whole = real != nullptr && std::trunc(*real) == *real && std::abs(*real) < 0x1p63;
  if (!whole && !number.is<std::int64_t>()) {
    raise(mismatch(Code::wrong_type, {}, "is", to_string(value), "an integer"));
  }
  const auto integer = whole ? static_cast<std::int64_t>(*real) : number.as<std::int64_t>();
  if (integer < lowest || integer > highest) {
    const bool unbounded = highest == std::numeric_limits<std::int64_t>::max();
    raise(mismatch(Code::bad_value, {}, "is", std::to_string(integer),
                   unbounded ? c10::str(lowest, " or more") : c10::str(lowest, " to ", highest)));
  }
  return integer;
}

double to_real(const Value& value) {
  const Value number = number_of(value);
  if (const auto* integer = number.get_if<std::int64_t>()) return static_cast<double>(*integer);
  if (!number.is<double>())
    raise(mismatch(Code::wrong_type, {}, "is", to_string(value), "a number"));
  return number.as<double>();
}

std::size_t to_choice(const Value& value, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, value.as<std::string>());
  if (found == names.end()) {
    raise(mismatch(Code::bad_value, {}, "is", to_string(value),
                   "one of " + joined(names, in_quotes)));
  }
  return static_cast<std::size_t>(found - names.begin());
}

Value choice_name(std::size_t choice, std::span<const std::string_view> names) {
  return choice < names.size() ? Value(std::string(names[choice])) : Value(choice);
}

std::vector<Value>& to_items(Value& value) {
  if (auto* tuple = value.get_if<Tuple>()) return *tuple;
  return value.as<List>();
}

}  // namespace detail
}  // namespace optstate
