// Owns the driver objects of one type. Handles are never reused, so a stale one is always detected.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "machine/fault.h"

namespace emulator {

inline uintptr_t last_handle_value = 0x1000;

template <class Handle, class Object>
class HandleTable {
 public:
  HandleTable(const char* type_name, CUresult error_code)
      : type_name_(type_name), error_code_(error_code) {}

  Handle insert(Object object) {
    const auto handle = reinterpret_cast<Handle>(last_handle_value += 16);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  Object& get(Handle handle) {
    const auto it = objects_.find(handle);
    ENFORCE(it != objects_.end(), error_code_, "invalid or destroyed %s=%p", type_name_,
            static_cast<void*>(handle));
    return it->second;
  }

  void erase(Handle handle) {
    get(handle);
    objects_.erase(handle);
  }

  size_t size() const { return objects_.size(); }

 private:
  const char* type_name_;
  CUresult error_code_;
  std::unordered_map<Handle, Object> objects_;
};

}  // namespace emulator
