#include "support/support.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <unistd.h>

#include <fstream>

#include "storage/posix/file.hpp"

static const pid_t kFirstProcess = getpid();

// A forked child abandons what its parent's threads held, in optstate as in OpenMP.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer calls it by this name.
extern "C" int __lsan_is_turned_off() { return getpid() != kFirstProcess; }

namespace optstate::test {
namespace {

at::Tensor noise(const std::string& label, at::IntArrayRef shape, at::TensorOptions options) {
  const at::Generator generator = at::detail::createCPUGenerator(std::hash<std::string>()(label));
  return at::randn(shape, generator).to(options);
}

}  // namespace

TempDir::TempDir()
    : path_(std::filesystem::temp_directory_path() / ("optstate-test-" + detail::random_suffix())) {
  std::filesystem::create_directory(path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Names TempDir::files() const {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(path_))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

int rounds(int quick) {
  const char* const factor = std::getenv("OPTSTATE_SOAK");
  return factor == nullptr ? quick : quick * std::stoi(factor);
}

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

std::string read_file(const std::filesystem::path& path) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::remove(path);  // Tensors may still map the old one.
  std::ofstream(path, std::ios::binary) << bytes;
}

Named make_params(const std::vector<std::pair<std::string, std::vector<std::int64_t>>>& shapes,
                  at::TensorOptions options) {
  Named params;
  for (const auto& [name, shape] : shapes)
    params.emplace_back(name, noise(name, shape, options).requires_grad_());
  return params;
}

Named small_params(at::TensorOptions options) {
  return make_params({{"a.weight", {4, 3}}, {"b.weight", {4, 3}}, {"b.bias", {4}}, {"scale", {}}},
                     options);
}

Named reversed_copy(const Named& params) {
  Named copy;
  for (const auto& [name, tensor] : params)
    copy.emplace_back(name, tensor.detach().clone().requires_grad_());
  std::ranges::reverse(copy);
  return copy;
}

std::vector<at::Tensor> tensors_of(const Named& params) {
  std::vector<at::Tensor> tensors;
  for (const auto& entry : params) tensors.push_back(entry.second);
  return tensors;
}

const at::Tensor& param(const Named& params, const std::string& name) {
  const auto found = std::ranges::find(params, name, &Named::value_type::first);
  if (found == params.end()) throw std::out_of_range(name);
  return found->second;
}

void train(torch::optim::Optimizer& optimizer, const Named& params, int first, int last) {
  for (int step = first; step < last; ++step) {
    for (const auto& [name, tensor] : params) {
      if (!tensor.requires_grad()) continue;
      tensor.mutable_grad() = tensor.detach() * 0.5 +
                              noise(name + std::to_string(step), tensor.sizes(), tensor.options());
    }
    optimizer.step();
  }
}

Value weights_of(const Named& params) {
  Map weights;
  for (const auto& [name, tensor] : params) weights[name] = tensor.detach().clone();
  return weights;
}

Value frozen(const StateDict& state) {
  Map groups;
  for (const ParamGroup& group : state.groups) {
    Names members = group.params;
    std::ranges::sort(members);
    std::string key = c10::Join(",", members);
    while (groups.contains(key)) key += "+";
    groups[key] = group.options;
  }
  Map params;
  for (const auto& [name, entry] : state.params) params[name] = entry.state;
  return map_tensors(Map{{"groups", groups}, {"params", params}, {"global", state.global}},
                     [](const at::Tensor& tensor) { return tensor.clone(); });
}

Error error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("no optstate::Error was thrown");
}

Names lines_of(const Error& error) { return lines_of(error.problems()); }

Names lines_of(const Problems& problems) {
  Names lines;
  for (const Problem& problem : problems) lines.push_back(to_string(problem));
  return lines;
}

}  // namespace optstate::test
