#pragma once

#include <nlohmann/json.hpp>

#include "pipeline/analysis/statistics.hpp"

namespace optstate::cli {

using Json = nlohmann::ordered_json;

/// A name may be any bytes.
inline std::string text_of(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

/// Adds the statistics to the object `row`.
inline Json with_statistics(Json row, const detail::Statistics& found) {
  row.update({{"elements", found.elements},
              {"non_finite", found.non_finite},
              {"min", found.has_range() ? Json(found.min) : Json()},
              {"max", found.has_range() ? Json(found.max) : Json()},
              {"norm", found.has_range() ? Json(found.norm()) : Json()}});
  return row;
}

}  // namespace optstate::cli
