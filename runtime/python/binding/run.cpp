#include "python/binding/run.hpp"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "pipeline/load/entry_options.hpp"
#include "pipeline/save/kept_plan.hpp"
#include "python/binding/foreign.hpp"
#include "python/binding/options.hpp"

namespace optstate::python {
namespace {

void add_generators(py::handle run, detail::FrontEnd& front_end) {
  front_end.get_generators = [get = share(run.attr("get_generators"))] {
    return with_gil([&] { return value_of((*get)(), {}).as<Map>(); });
  };
  front_end.set_generators = [set = share(run.attr("set_generators"))](const Map& states) {
    with_gil([&] {
      try {
        (*set)(object_of(states, {}));
      } catch (const py::error_already_set& error) {
        pass_on_signal(error);
        detail::fail(Code::bad_value,
                     "a generator refused its state: ", std::string(py::repr(error.value())));
      }
    });
  };
  front_end.remember_generators = [remember = share(run.attr("remember_generators"))] {
    return [put_back = with_gil([&] { return share((*remember)()); })] {
      with_gil([&] { (*put_back)(); });
    };
  };
}

auto on_two_tensors(const py::object& function) {
  return [call = share(function)](const at::Tensor& a, const at::Tensor& b) {
    return with_gil([&] {
      const py::object result = (*call)(object_of(a, {}), object_of(b, {}));
      return result.is_none() ? at::Tensor() : tensor_of(result);
    });
  };
}

}  // namespace

PythonRun::PythonRun(py::handle run) {
  for (const py::handle member : run.attr("members")) {
    detail::Member added{member.attr("name").cast<std::string>(), nullptr,
                         member.attr("loads").cast<bool>()};
    if (py::bool_(member.attr("options")))
      added.adjust = std::bind_front(detail::apply_entry_options,
                                     options_from<LoadOptions>(member.attr("options"), py::none()));
    const py::object make = member.attr("make");
    added.is_part = py::isinstance<py::tuple>(make);
    for (const py::handle each :
         added.is_part ? py::tuple(make) : py::tuple(py::make_tuple(make))) {
      added.participant = &entries_.emplace_back(py::reinterpret_borrow<py::object>(each));
      run_.members.push_back(added);
    }
  }
  run_.is_checkpoint = run.attr("is_checkpoint").cast<bool>();
  run_.is_whole = run.attr("is_whole").cast<bool>();
  run_.has_global_generators = run.attr("has_global_generators").cast<bool>();
  run_.kept_plan = run.attr("kept_plan").cast<std::shared_ptr<detail::KeptPlan>>();
  detail::FrontEnd& front_end = run_.front_end;
  if (const py::object id = run.attr("id"); !id.is_none()) {
    front_end.run_id = std::string(py::bytearray(id));
    front_end.set_run_id = [held = share(id)](const std::string& text) {
      with_gil([&] { (*held)[py::slice(py::none(), py::none(), py::none())] = py::bytes(text); });
    };
  }
  front_end.language = detail::Language::python;
  front_end.warn = [this](const std::string& warning) { warnings_.push_back(warning); };
  if (const py::object log = run.attr("logger")(); !log.is_none())
    front_end.log = [held = share(log)](const std::string& line) {
      with_gil([&] { (*held)(lenient(line)); });
    };
  add_generators(run, front_end);
  std::tie(front_end.place.rank, front_end.place.size) =
      run.attr("place")().cast<std::pair<int, int>>();
  if (!run.attr("store").is_none()) front_end.store = held_by<c10d::Store>(run.attr("store"));
  front_end.default_ranks = [make = share(run.attr("default_ranks"))] {
    return with_gil([&] { return (*make)().cast<Ranks>(); });
  };
  front_end.local_of = on_two_tensors(run.attr("local_of"));
  front_end.shard_like = on_two_tensors(run.attr("shard_like"));
}

}  // namespace optstate::python
