#pragma once

#include <cstddef>

namespace optstate::detail {

/// Asks for huge pages under this thread's next small blocks from malloc(), for about as many
/// bytes. It is only a hint, and touches no memory.
void prepare_heap(std::size_t bytes);

}  // namespace optstate::detail
