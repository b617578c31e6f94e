#pragma once

#include <ATen/core/Tensor.h>

#include <string>

/// What the parts of the device share.
namespace burnish::emulated {

/// Adds one to a figure of `pretend_count`.
void count(const std::string& name);
bool is_broken(const std::string& name);

c10::DeviceIndex current_device();
c10::Allocator* device_allocator();
bool is_pinned(const void* data);

/// A CPU tensor over a tensor's memory, which for the device's must be open.
at::Tensor opened(const at::Tensor& tensor);

/// Fills `to` with NaN now, and with `values` once the host has waited for it.
void deliver_later(const at::Tensor& to, const at::Tensor& values);
/// What a copy that is queued now would find in a host tensor, after the copies queued before it.
at::Tensor once_delivered(const at::Tensor& host);

}  // namespace burnish::emulated
