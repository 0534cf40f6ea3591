// libtorch's samplers would take each other's state, or that of another dataset or rank.
#pragma once

#include <typeinfo>

#include "optstate/detail/stage.hpp"

namespace optstate::detail {

/// `live` is what the object's archive holds now. Does nothing for an object that is no sampler.
void require_same_sampler(const std::type_info& type, const Map& saved, const Map& live,
                          const Stage& here);

}  // namespace optstate::detail
