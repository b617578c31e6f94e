#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "burnish/ops/runtime/tensor.h"

/// The interface to c10d, which keeps its slow headers out of the rest of the build.
namespace burnish::comm {

/// A handle to an asynchronous transfer. Calling it waits, like c10d::Work::wait: under NCCL, only
/// the current stream waits.
using Work = std::function<void()>;

/// A separate connection to the rendezvous store.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Returns the key's value afterwards.
  virtual std::string set_if_absent(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

/// A c10d process group. Tensors must be contiguous, and their device selects the backend.
class Transport {
 public:
  /// Looks the group up by its registered name.
  static std::shared_ptr<Transport> open(const std::string& name);
  virtual ~Transport() = default;

  [[nodiscard]] virtual int64_t rank() const = 0;
  [[nodiscard]] virtual int64_t size() const = 0;
  virtual Work send(const Tensor& values, int64_t to) = 0;
  virtual Work recv(const Tensor& values, int64_t from) = 0;
  virtual Work all_reduce(const Tensor& values) = 0;
  virtual Work all_gather(Tensor all, Tensor local) = 0;
  virtual Work reduce_scatter(Tensor local, Tensor all) = 0;
  /// The counts are rows per rank.
  virtual Work all_to_all(Tensor received, Tensor sent, std::vector<int64_t> received_counts,
                          std::vector<int64_t> sent_counts) = 0;
  virtual std::unique_ptr<KeyValueStore> connect_store() = 0;
};

}  // namespace burnish::comm
