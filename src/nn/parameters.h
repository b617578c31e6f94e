#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "burnish/ops/master_weight.h"
#include "burnish/ops/rounding.h"

namespace burnish::nn {

/// A tensor of a Hugging Face checkpoint, and its place in a flat buffer.
struct NamedTensor {
  std::string name;
  int64_t offset = 0;
  std::vector<int64_t> shape;  // as it is computed with
  bool transposed = false;     // checkpoints hold its transpose
  bool is_table = false;       // an embedding or a head, with a row for each token or position

  /// Its part of a buffer that is laid out like the flat one, shaped as checkpoints hold it.
  [[nodiscard]] Tensor in(const Tensor& flat) const;
  [[nodiscard]] ops::MasterWeight in(const ops::MasterWeight& flat) const;
  [[nodiscard]] std::vector<int64_t> stored_shape() const;
};

/// Some rows of a parameter that checkpoints hold under a name of their own.
struct Part {
  std::string name;
  int64_t rows = 0;
};

/// Parameters of one kind, end to end in one buffer, with their gradients in another.
class FlatGroup {
 public:
  /// Declares a parameter made of `parts`: a matrix, or with no `columns` a vector. The result is
  /// kept pointing at the buffers.
  const ops::Weight* add(const std::vector<Part>& parts, int64_t columns = 0,
                         bool transposed = false);
  const ops::Weight* add_table(const std::string& name, int64_t rows, int64_t columns);

  /// Makes zeroed memory for all that was declared. With `exact`, narrow weights keep all bits.
  void allocate(at::ScalarType type, at::Device device, bool exact);
  /// Changes the type that is computed with, and loses no bit.
  void convert(at::ScalarType type);
  /// Exchanges the values that are computed with for a copy that was taken of them.
  void swap_values(Tensor& other);
  /// Makes zeroed gradients of a type, or frees them. Ops add to a gradient only while it exists.
  void set_gradients(std::optional<at::ScalarType> type);
  /// Keys the rounding of bf16 gradients from here on.
  void reseed(uint64_t key) { dither_ = ops::Dither(key); }

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const ops::MasterWeight& weights() const { return weights_; }
  [[nodiscard]] const Tensor& grads() const { return grads_; }
  [[nodiscard]] const std::vector<NamedTensor>& tensors() const { return tensors_; }

 private:
  struct Parameter {
    NamedTensor place;
    ops::Weight weight;
  };

  void point_at_buffers();

  std::deque<Parameter> parameters_;
  std::vector<NamedTensor> tensors_;
  int64_t size_ = 0;
  ops::MasterWeight weights_;
  Tensor grads_;
  ops::Dither dither_;
};

/// All of a model's parameters. Blocks point into it, so it is neither copied nor moved.
struct Parameters {
  FlatGroup matrices;  // in the compute type
  FlatGroup vectors;   // norms and biases: always fp32, and never decayed
  FlatGroup adapters;  // in the compute type. If there are any, nothing else trains.

  Parameters() = default;
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;
  ~Parameters() = default;

  [[nodiscard]] bool has_adapters() const { return adapters.size() > 0; }
  [[nodiscard]] std::vector<FlatGroup*> base() { return {&matrices, &vectors}; }
  [[nodiscard]] std::vector<FlatGroup*> trainable() {
    return has_adapters() ? std::vector{&adapters} : base();
  }
  void reseed(uint64_t key) {
    for (FlatGroup* group : trainable()) group->reseed(key);
  }
};

/// Holds gradients for all that trains, while it lives. Those of vectors are always fp32.
class GradientScope {
 public:
  explicit GradientScope(Parameters& parameters, at::ScalarType type = at::kFloat);
  ~GradientScope();
  GradientScope(const GradientScope&) = delete;
  GradientScope& operator=(const GradientScope&) = delete;

 private:
  std::vector<FlatGroup*> groups_;
};

}  // namespace burnish::nn
