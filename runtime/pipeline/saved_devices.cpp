#include "pipeline/saved_devices.hpp"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>

#include "state/walk.hpp"

namespace optstate::detail {
namespace {

std::vector<at::Device> devices_of(const std::vector<Member>& members) {
  std::vector<at::Device> devices;
  for (const Member& member : members) {
    const NamedTensors named = member.about.tensors();
    for (const auto& [name, tensor] : named.items) {
      if (tensor.defined() && std::ranges::count(devices, tensor.device()) == 0)
        devices.push_back(tensor.device());
    }
  }
  return devices;
}

at::Device home_for(const std::string& name, const std::vector<at::Device>& in_use) {
  at::Device saved = at::kCPU;
  try {
    saved = at::Device(name);
  } catch (const c10::Error&) {
    return at::kCPU;  // The name of a backend that this process has not loaded.
  }
  if (std::ranges::count(in_use, saved) > 0) return saved;
  const auto alike = std::ranges::find(in_use, saved.type(), &at::Device::type);
  if (alike != in_use.end()) return *alike;
  if (!in_use.empty() || saved.is_meta() || !c10::impl::hasDeviceGuardImpl(saved.type()))
    return at::kCPU;
  const auto& backend = *c10::impl::getDeviceGuardImpl(saved.type());
  if (backend.deviceCount() == 0) return at::kCPU;
  return saved.has_index() && saved.index() < backend.deviceCount() ? saved : backend.getDevice();
}

// `names` has a device's name for some paths.
void add_homes(const Value& saved, const Map& names,
               const std::function<at::Device(const std::string&)>& device_named, Homes& homes) {
  if (names.empty()) return;
  visit_tensors(saved, {}, [&](const Trail& trail, const Value& tensor) {
    const Value* const name = names.find(to_string(trail.path()));
    if (name != nullptr && tensor.is<Stored>())
      homes.insert_or_assign(tensor.as<Stored>().get(), device_named(name->as<std::string>()));
  });
}

}  // namespace

void record_devices(Value& entry, bool with_index) {
  if (!entry.is<Map>()) return;
  Map names;
  visit_tensors(entry, {}, [&](const Trail& trail, const Value& tensor) {
    const at::Device device = tensor.as<at::Tensor>().device();
    if (!device.is_cpu())
      names[to_string(trail.path())] = (with_index ? device : at::Device(device.type())).str();
  });
  if (!names.empty()) entry.as<Map>()[kDevicesKey] = std::move(names);
}

Homes take_saved_devices(Value& entry, const std::vector<Member>& members) {
  Map* const entries = entry.get_if<Map>();
  if (entries == nullptr || !entries->contains(kDevicesKey)) return {};
  const Map names = entries->at(kDevicesKey).as<Map>();
  entries->erase(kDevicesKey);
  Homes homes;
  add_homes(
      entry, names,
      [in_use = devices_of(members)](const std::string& name) { return home_for(name, in_use); },
      homes);
  return homes;
}

void follow_live_devices(const Value& saved, const Value& live, Homes& homes) {
  Map names;
  visit_tensors(live, {}, [&](const Trail& trail, const Value& tensor) {
    const at::Device device = tensor.as<at::Tensor>().device();
    if (!device.is_meta()) names[to_string(trail.path())] = device.str();
  });
  add_homes(saved, names, [](const std::string& name) { return at::Device(name); }, homes);
}

}  // namespace optstate::detail
