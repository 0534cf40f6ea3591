// Writes pickle protocol 2, the only one that torch.load accepts with weights_only=True.
#include <algorithm>
#include <bit>

#include "formats/byte_cursor.hpp"
#include "formats/torch/pickle_opcodes.hpp"
#include "formats/torch/pickle_screen.hpp"
#include "formats/torch/torch_files.hpp"
#include "formats/torch/torch_storage.hpp"
#include "formats/torch/zip.hpp"
#include "state/address_index.hpp"
#include "state/limits.hpp"
#include "state/walk.hpp"

namespace optstate::detail {
namespace {

class Pickler {
 public:
  std::string run(const Value& root) {
    // Other files load on any machine. Lightning puts a model on the device that its file names.
    names_devices_ = root.is<Map>() && root.as<Map>().contains("pytorch-lightning_version");
    value(root, {}, 0);
    return finish();
  }

  std::string run(const Object& instance,
                  const Dict<std::function<void(const PairSink&)>>& large_dicts) {
    memo_.emplace();
    const PairSink set_item = [&](const Value& key, const Value& item) {
      value(key, {}, 2);
      value(item, {}, 2);
      emit(Opcode::setitem);
    };
    begin_object(instance, {}, 0);
    emit(Opcode::empty_dict);
    for (const auto& [name, give_pairs] : large_dicts) {
      text(name);
      emit(Opcode::empty_dict);
      give_pairs(set_item);
      emit(Opcode::setitem);
    }
    for (const auto& [key, item] : instance.state.as<Map>()) set_item(key.name(), item);
    emit(Opcode::build);
    return finish();
  }

  const std::vector<Value>& storages() const { return storages_.all(); }

 private:
  void emit(Opcode op) { out_ += static_cast<char>(op); }

  std::string finish() {
    emit(Opcode::stop);
    screen_pickle(out_);  // What the reader would refuse is not written.
    return std::move(out_);
  }

  // Replaces what was written since `start` with a reference, if it was written before.
  void share(std::size_t start) {
    if (!memo_) return;
    const std::size_t key = memo_->position(std::string_view(out_).substr(start));
    const bool is_new = key == memo_->size();
    if (is_new) memo_->insert(out_.substr(start), true);
    if (!is_new) out_.resize(start);
    emit(key < 256 ? (is_new ? Opcode::binput : Opcode::binget)
                   : (is_new ? Opcode::long_binput : Opcode::long_binget));
    key < 256 ? append_number<std::uint8_t>(out_, key) : append_number<std::uint32_t>(out_, key);
  }

  [[noreturn]] static void refuse(const Trail& trail, const std::string& why) {
    raise({.code = Code::unsupported, .path = trail.path(), .message = why});
  }

  void global(std::string_view module, std::string_view name) {
    const std::size_t start = out_.size();
    emit(Opcode::global);
    out_.append(module).append("\n").append(name).append("\n");
    share(start);
  }

  void text(std::string_view utf8) {
    const std::size_t start = out_.size();
    emit(Opcode::binunicode);
    append_number<std::uint32_t>(out_, utf8.size());
    out_ += utf8;
    share(start);
  }

  void integer(std::int64_t number) {
    if (number >= 0 && number < 256) {
      emit(Opcode::binint1);
      append_number<std::uint8_t>(out_, number);
    } else if (number == static_cast<std::int32_t>(number)) {
      emit(Opcode::binint);
      append_number<std::int32_t>(out_, number);
    } else {
      emit(Opcode::long1);
      out_ += '\10';
      append_number<std::int64_t>(out_, number);
    }
  }

  template <class Body>
  void marked(Opcode closing, Body body) {
    emit(Opcode::mark);
    body();
    emit(closing);
  }

  template <class Body>
  void call(std::string_view module, std::string_view name, Body arguments) {
    global(module, name);
    marked(Opcode::tuple, arguments);
    emit(Opcode::reduce);
  }

  void dimensions(at::IntArrayRef numbers) {
    marked(Opcode::tuple,
           [&] { std::ranges::for_each(numbers, [&](std::int64_t n) { integer(n); }); });
  }

  void storage(std::string_view class_name, const Value& tensor) {
    const TensorInfo info = *info_of(tensor);
    const bool untyped = class_name == "UntypedStorage";
    marked(Opcode::tuple, [&] {
      text("storage");
      global(untyped ? "torch.storage" : "torch", class_name);
      text(std::to_string(storages_.add(tensor).first));
      const at::Tensor* const live = names_devices_ ? tensor.get_if<at::Tensor>() : nullptr;
      text(live != nullptr ? live->device().str() : "cpu");
      integer(info.numel() *
              (untyped ? static_cast<std::int64_t>(c10::elementSize(info.dtype)) : 1));
    });
    emit(Opcode::binpersid);
  }

  void dense_tensor(const Value& tensor) {
    const TensorInfo info = *info_of(tensor);
    const auto* const typed = std::ranges::find(kStorageClasses, info.dtype,
                                                &decltype(kStorageClasses)::value_type::second);
    const bool untyped = typed == kStorageClasses.end();
    call("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2", [&] {
      storage(untyped ? "UntypedStorage" : typed->first, tensor);
      integer(0);
      dimensions(info.shape);
      dimensions(dense_strides(info.shape, strides_of(tensor)));
      emit(Opcode::newfalse);
      call("collections", "OrderedDict", [] {});
      if (untyped) global("torch", dtype_name(info.dtype));
    });
  }

  void sparse_tensor(const Value& tensor) {
    const SparseParts parts = sparse_parts(tensor);
    call("torch._utils", "_rebuild_sparse_tensor", [&] {
      call("torch.serialization", "_get_layout", [&] { text("torch.sparse_coo"); });
      marked(Opcode::tuple, [&] {
        dense_tensor(parts.indices);
        dense_tensor(parts.values);
        call("torch", "Size", [&] { dimensions(info_of(tensor)->shape); });
        emit(parts.coalesced ? Opcode::newtrue : Opcode::newfalse);
      });
    });
  }

  void bytes(const std::string& data) {
    std::string latin1;
    for (const char c : data) {
      const auto byte = static_cast<unsigned char>(c);
      if (byte >= 0x80) latin1 += static_cast<char>(0xC0U | (byte >> 6U));
      latin1 += static_cast<char>(byte < 0x80 ? byte : 0x80U | (byte & 0x3FU));
    }
    call("_codecs", "encode", [&] {
      text(latin1);
      text("latin1");
    });
  }

  void items(Opcode closing, std::span<const Value> values, const Trail& trail, int depth) {
    if (values.empty() && closing != Opcode::tuple) return;
    // In batches, as Python writes them, so that a reader's stack stays short.
    const std::size_t batch = closing == Opcode::tuple ? values.size() : 1000;
    const std::size_t start = out_.size();
    std::size_t i = 0;
    do {
      marked(closing, [&] {
        for (const std::size_t end = std::min(i + batch, values.size()); i < end; ++i)
          value(values[i], trail / i, depth + 1);
      });
    } while (i < values.size());
    if (closing == Opcode::tuple) share(start);
  }

  void begin_object(const Object& object, const Trail& trail, int depth) {
    const Tuple& arguments = object.arguments;
    if (object.module != kMarkerModule) {
      if ((object.module + object.name).find('\n') != std::string::npos)
        refuse(trail, "is an object whose class has an impossible name");
      global(object.module, object.name);
      if (object.form == Object::Form::reference) return;
      items(Opcode::tuple, arguments, trail, depth);
      emit(object.form == Object::Form::call ? Opcode::reduce : Opcode::newobj);
    } else if (object.name == "dict") {
      emit(Opcode::empty_dict);
    } else if (object.name == "call" && !arguments.empty()) {
      value(arguments[0], trail, depth + 1);
      items(Opcode::tuple, std::span(arguments).subspan(1), trail, depth);
      emit(Opcode::reduce);
    } else if (object.name == "integer" && arguments.size() == 1) {
      const std::string& digits = arguments[0].as<Bytes>().data;
      emit(digits.size() < 256 ? Opcode::long1 : Opcode::long4);
      digits.size() < 256 ? append_number<std::uint8_t>(out_, digits.size())
                          : append_number<std::uint32_t>(out_, digits.size());
      out_ += digits;
    } else if (object.name == "storage" && arguments.size() == 2 &&
               arguments[0].is<std::string>() &&
               arguments[0].as<std::string>().find('\n') == std::string::npos &&
               info_of(arguments[1]) && !info_of(arguments[1])->sparse) {
      storage(arguments[0].as<std::string>(), arguments[1]);
    } else {
      refuse(trail, "cannot be pickled again: it stands for " +
                        (arguments.empty() ? object.name : to_string(arguments[0])));
    }
  }

  void end_object(const Object& object, const Trail& trail, int depth) {
    items(Opcode::appends, object.items, trail, depth);
    items(Opcode::setitems, object.entries, trail, depth);
    if (object.state.is<None>()) return;
    value(object.state, trail, depth + 1);
    emit(Opcode::build);
  }

  void string(const std::string& utf8, const Trail& trail) {
    if (!is_utf8(utf8)) refuse(trail, "is a string that is not UTF-8; keep it as Bytes");
    text(utf8);
  }

  void map(const Map& entries, const Trail& trail, int depth) {
    entries.subclass ? begin_object(*entries.subclass, trail, depth) : emit(Opcode::empty_dict);
    if (!entries.empty()) {
      marked(Opcode::setitems, [&] {
        for (const auto& [key, item] : entries) {
          key.is_name() ? string(key.name(), trail) : integer(key.index());
          value(item, trail / key, depth + 1);
        }
      });
    }
    if (entries.subclass) end_object(*entries.subclass, trail, depth);
  }

  void value(const Value& v, const Trail& trail, int depth) {
    // The entries' own dict, and an optimizer's envelope, come on top of the values' depth.
    if (depth > kMaxDepth + 4) fail(Code::limit, "values nest more than ", kMaxDepth, " deep");
    if (out_.size() > kMaxManifestBytes)
      fail(Code::limit, "it holds too much outside tensors; keep bulk data in tensors");
    if (const std::optional<TensorInfo> info = info_of(v)) {
      info->sparse ? sparse_tensor(v) : dense_tensor(v);
    } else if (const auto* flag = v.get_if<bool>()) {
      emit(*flag ? Opcode::newtrue : Opcode::newfalse);
    } else if (const auto* whole = v.get_if<std::int64_t>()) {
      integer(*whole);
    } else if (const auto* real = v.get_if<double>()) {
      emit(Opcode::binfloat);
      append_number<std::uint64_t>(out_, __builtin_bswap64(std::bit_cast<std::uint64_t>(*real)));
    } else if (const auto* utf8 = v.get_if<std::string>()) {
      string(*utf8, trail);
    } else if (const auto* data = v.get_if<Bytes>()) {
      bytes(data->data);
    } else if (const auto* tuple = v.get_if<Tuple>()) {
      items(Opcode::tuple, *tuple, trail, depth);
    } else if (const auto* list = v.get_if<List>()) {
      emit(Opcode::empty_list);
      items(Opcode::appends, *list, trail, depth);
    } else if (const auto* entries = v.get_if<Map>()) {
      map(*entries, trail, depth);
    } else if (const auto* object = v.get_if<Object>()) {
      const std::size_t start = out_.size();
      begin_object(*object, trail, depth);
      end_object(*object, trail, depth);
      if (object->form == Object::Form::call) share(start);
    } else {
      emit(Opcode::none);
    }
  }

  std::string out_{static_cast<char>(Opcode::proto), 2};
  std::optional<Dict<bool>> memo_;  // Runs of the pickle, in the order of their keys.
  DistinctTensors storages_;
  bool names_devices_ = false;
};

}  // namespace

std::string pickle_of(const Value& root) { return Pickler().run(root); }

std::string pickle_of(const Object& instance,
                      const Dict<std::function<void(const PairSink&)>>& large_dicts) {
  return Pickler().run(instance, large_dicts);
}

Block add_torch_zip(ZipImage& file, const Value& root, const Dict<std::string>& more) {
  Pickler pickler;
  std::vector<std::pair<std::string, Extent>> entries;
  entries.emplace_back("archive/data.pkl", extent_of_bytes(pickler.run(root)));
  entries.emplace_back("archive/byteorder", extent_of_bytes("little"));
  for (std::size_t i = 0; i < pickler.storages().size(); ++i) {
    entries.emplace_back("archive/data/" + std::to_string(i),
                         extent_of(pickler.storages()[i], /*row_major=*/false));
  }
  for (const auto& [name, bytes] : more)
    entries.emplace_back("archive/" + name, extent_of_bytes(bytes));
  entries.emplace_back("archive/version", extent_of_bytes("3\n"));
  return file.add_zip(std::move(entries));
}

}  // namespace optstate::detail
