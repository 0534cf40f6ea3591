// All that a generated header needs, and all that its users need to go with it.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "optstate/detail/traits.hpp"
#include "optstate/optstate.hpp"
