// The files of torch.save and of libtorch's torch::save.
#pragma once

#include <memory>
#include <string_view>

#include "formats/torch/zip.hpp"
#include "optstate/value.hpp"

namespace optstate::detail {

/// What a legacy file's first pickle holds, at whatever protocol.
inline constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// `place` is the run of the file that holds the zip.
Value read_torch_zip(const std::shared_ptr<Input>& file, const Block& place);
Value read_torch_legacy(const std::shared_ptr<Input>& file);

/// A bare pickle, of a value with no tensor.
std::string pickle_of(const Value& root);

using PairSink = std::function<void(const Value& key, const Value& item)>;
/// The same, of an instance whose attributes are dicts too large to build, each given by a
/// function, and then those of its `state`. Equal strings, tuples and calls are written once.
std::string pickle_of(const Object& instance,
                      const Dict<std::function<void(const PairSink&)>>& large_dicts);

/// Returns the zip's place. Unless `root` holds foreign objects, torch.load opens it with
/// weights_only=True. `more` has further records, by name.
Block add_torch_zip(ZipImage& file, const Value& root, const Dict<std::string>& more = {});

}  // namespace optstate::detail
