// The segments that DDP, torch.compile, FSDP and activation checkpointing put into names.
#pragma once

#include <string>
#include <string_view>

#include "optstate/dict.hpp"
#include "optstate/named_tensors.hpp"

namespace optstate::detail {

/// One of them is `module`, which may as well be a submodule's own name.
bool has_wrapper_segment(std::string_view name);
std::string without_wrappers(std::string_view name);

/// Finds the live name that differs from a saved one only in such segments.
class LiveNames {
 public:
  explicit LiveNames(const NamedTensors& live);
  /// `saved` itself if there is none, or several.
  std::string match(const std::string& saved) const;

 private:
  // Of tensors, and of the submodules that hold them.
  struct Index {
    void add(const std::string& name);
    const std::string* find(const std::string& name) const;

    Dict<std::string> exact;
    Dict<std::vector<std::string>> by_bare_name;
  };
  Index tensors_;
  Index holders_;
};

}  // namespace optstate::detail
