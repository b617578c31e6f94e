#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "burnish/ops/tensor.h"

/// All that Burnish takes from c10d, whose headers are slow to compile.
namespace burnish::comm {

/// Returns once a transfer is done. On a GPU, it is the current stream that waits.
using Completion = std::function<void()>;

/// The store that ranks met at, through a connection of its own.
class Board {
 public:
  virtual ~Board() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Sets a key that has no value yet, and returns the one that it then has.
  virtual std::string claim(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> find(const std::string& key) = 0;
};

/// A process group. Tensors are contiguous, and their device picks the back end.
class Link {
 public:
  /// By the name that c10d has it registered under.
  static std::shared_ptr<Link> open(const std::string& name);
  virtual ~Link() = default;

  [[nodiscard]] virtual int64_t rank() const = 0;
  [[nodiscard]] virtual int64_t size() const = 0;
  virtual Completion send(const Tensor& values, int64_t to) = 0;
  virtual Completion receive(const Tensor& values, int64_t from) = 0;
  virtual Completion all_reduce(const Tensor& values) = 0;
  virtual Completion all_gather(Tensor all, Tensor own) = 0;
  virtual Completion reduce_scatter(Tensor own, Tensor all) = 0;
  /// The counts are of rows, for each rank.
  virtual Completion all_to_all(Tensor in, Tensor out, std::vector<int64_t> in_counts,
                                std::vector<int64_t> out_counts) = 0;
  virtual std::unique_ptr<Board> board() = 0;
};

}  // namespace burnish::comm
