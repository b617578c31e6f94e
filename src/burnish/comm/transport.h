#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "burnish/ops/runtime/tensor.h"

/// All that Burnish takes from c10d, whose headers are slow to compile.
namespace burnish::comm {

/// Returns once a transfer is done. On a GPU, it is the current stream that waits.
using Work = std::function<void()>;

/// The store that ranks met at, through a connection of its own.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Sets a key that has no value yet, and returns the one that it then has.
  virtual std::string set_if_absent(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

/// A process group. Tensors are contiguous, and their device picks the back end.
class Transport {
 public:
  /// By the name that c10d has it registered under.
  static std::shared_ptr<Transport> open(const std::string& name);
  virtual ~Transport() = default;

  [[nodiscard]] virtual int64_t rank() const = 0;
  [[nodiscard]] virtual int64_t size() const = 0;
  virtual Work send(const Tensor& values, int64_t to) = 0;
  virtual Work recv(const Tensor& values, int64_t from) = 0;
  virtual Work all_reduce(const Tensor& values) = 0;
  virtual Work all_gather(Tensor all, Tensor own) = 0;
  virtual Work reduce_scatter(Tensor own, Tensor all) = 0;
  /// The counts are of rows, for each rank.
  virtual Work all_to_all(Tensor in, Tensor out, std::vector<int64_t> in_counts,
                          std::vector<int64_t> out_counts) = 0;
  virtual std::unique_ptr<KeyValueStore> connect_store() = 0;
};

}  // namespace burnish::comm
