#include <unistd.h>

#include <chrono>
#include <iostream>

#include "optstate/options.hpp"
#include "state/failure.hpp"
#include "state/size_text.hpp"

#ifdef OPTSTATE_HAS_INDICATORS
#include <indicators/progress_bar.hpp>

namespace optstate {
namespace {

class TerminalBar {
 public:
  explicit TerminalBar(std::string label) : label_(std::move(label)) {}
  TerminalBar(const TerminalBar&) = delete;
  TerminalBar& operator=(const TerminalBar&) = delete;
  ~TerminalBar() { erase(); }

  void show(std::uint64_t done, std::uint64_t total) {
    namespace option = indicators::option;
    if (done >= total) return erase();
    if (Clock::now() < next_) return;
    next_ = Clock::now() + kPause;
    if (!bar_)
      bar_.emplace(option::BarWidth(24), option::PrefixText(detail::escaped(label_) + " "),
                   option::ShowPercentage(true), option::Stream(std::cerr));
    bar_->set_option(
        option::PostfixText(detail::size_text(done) + " of " + detail::size_text(total)));
    bar_->set_progress(
        static_cast<std::size_t>(99.9 * static_cast<double>(done) / static_cast<double>(total)));
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kPause = std::chrono::milliseconds(100);

  void erase() {
    if (bar_) std::cerr << "\r\033[K";
    bar_.reset();
  }

  std::string label_;
  Clock::time_point next_ = Clock::now() + (2 * kPause);
  std::optional<indicators::ProgressBar> bar_;
};

}  // namespace

Progress progress_bar(std::string label) {
  if (::isatty(STDERR_FILENO) == 0) return {};
  return [bar = std::make_shared<TerminalBar>(std::move(label))](std::uint64_t done,
                                                                 std::uint64_t total) {
    bar->show(done, total);
    return true;
  };
}

}  // namespace optstate
#else
optstate::Progress optstate::progress_bar(std::string /*label*/) { return {}; }
#endif
