// A background save belongs to the process that started it, which waits for it before it exits.
#pragma once

#include <memory>

#include "formats/registry.hpp"
#include "optstate/error.hpp"
#include "optstate/save_handle.hpp"
#include "pipeline/save/save_order.hpp"

namespace optstate::detail {

/// Runs `write` on a thread of its own, and then gives up its place in the queue. The handle's
/// wait() returns `report`, as `write` has left it.
SaveHandle write_in_background(Write write, std::unique_ptr<SaveTicket> ticket,
                               const SaveOptions& options,
                               std::shared_ptr<const SaveReport> report = nullptr);
/// For a save that has ended already.
SaveHandle finished_save(std::shared_ptr<const SaveReport> report);

/// For the process's exit. An interruption cancels those that still run.
void finish_background_saves();

/// The failures of saves whose handles were dropped with no wait(). Each is returned once.
Problems take_unreported_failures();
bool has_unreported_failures();

/// The problems of a background save that failed with `failure`, as a later call reports them.
Problems as_earlier_failure(const std::exception_ptr& failure);

}  // namespace optstate::detail
