#include "python/binding/run.hpp"

namespace optstate::python {

PythonRun::PythonRun(py::handle run) {
  for (const py::handle member : run.attr("members")) {
    run_.members.push_back({member.attr("name").cast<std::string>(),
                            &entries_.emplace_back(member.attr("make")),
                            member.attr("loads").cast<bool>()});
  }
  run_.front_end = {
      .language = detail::Language::python,
      .warn = [this](const std::string& warning) { warnings_.push_back(warning); },
      .remember_generators =
          [remember = share(run.attr("remember_generators"))]() -> std::function<void()> {
        return [put_back = with_gil([&] { return share((*remember)()); })] {
          with_gil([&] { (*put_back)(); });
        };
      },
      .default_ranks =
          [make = share(run.attr("default_ranks"))] {
            return with_gil([&] { return (*make)().cast<Ranks>(); });
          }};
}

}  // namespace optstate::python
