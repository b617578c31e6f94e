#pragma once

#include <string>
#include <vector>

#include "burnish/nn/parameters.h"
#include "burnish/nn/pass.h"
#include "burnish/nn/spec.h"
#include "burnish/ops/linear.h"

namespace burnish::nn {

struct LoraSpec {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
};

/// Something that LoRA can adapt: a linear module, or else what PEFT takes as a bare parameter.
struct LoraTarget {
  std::string name;
  bool is_parameter = false;
};
/// By the names of targets.
using LoraSpecs = std::map<std::string, LoraSpec>;

/// Adds a matrix's adapter to its fp32 `rows`, from `first` on, as checkpoints hold them.
using Fold = std::function<void(int64_t first, const Tensor& rows)>;
/// By the names of stored tensors.
using Folds = std::map<std::string, Fold>;

/// A block with weights that LoRA can adapt.
class Adaptable {
 public:
  virtual ~Adaptable() = default;
  [[nodiscard]] virtual std::vector<LoraTarget> targets() const = 0;
  /// Declares adapters for those of its targets that are named, under PEFT's tensor names.
  virtual void adapt(Parameters& parameters, const LoraSpecs& specs) = 0;
  /// In one process, with adapters in fp32. The block's own weights need no memory.
  [[nodiscard]] virtual Folds folds() const = 0;
};

/// The name of an adapter's tensor for a module: its `half` is 'A' or 'B'.
std::string adapter_name(const std::string& module, char half);

/// One or more projections of the same input, held as one matrix and computed in one GEMM.
class Linear : public Adaptable {
 public:
  /// `widths` are the projections' output sizes. Under a single name they are one module.
  /// Cut by rows, a tensor rank gives some of the outputs. Cut by columns, it takes some of the
  /// inputs, and gives a share of each output.
  Linear(Parameters& parameters, const LinearSpec& spec, int64_t in,
         const std::vector<int64_t>& widths, Cut cut = Cut::kNone);

  /// Unless `value_wanted`, the result serves only to send a gradient back.
  [[nodiscard]] Tensor forward(const Tensor& x, const Pass& pass, bool value_wanted = true) const;

  [[nodiscard]] Tensor forward_in_fp32(const Tensor& x, const Pass& pass) const;
  /// The matrix with its adapters added in. Records no gradient.
  [[nodiscard]] Tensor merged() const;
  /// For one module with no bias, `forward` is input * matrix', and both record gradients. An
  /// adapter adds columns to each. The matrix is fp32.
  struct Factors {
    Tensor input;
    Tensor matrix;
  };
  [[nodiscard]] Factors factors(const Tensor& x, const Pass& pass) const;

  [[nodiscard]] std::vector<LoraTarget> targets() const override;
  void adapt(Parameters& parameters, const LoraSpecs& specs) override;
  [[nodiscard]] Folds folds() const override;
  [[nodiscard]] const std::vector<Part>& modules() const { return modules_; }
  /// Has adapters take it for the bare weight of a module that is not a linear one.
  void adapt_as_weight_of(const std::string& module) { owner_ = module; }

 private:
  struct Adapter {
    int64_t offset;
    const ops::Weight* down;
    const ops::Weight* up;
    LoraSpec spec;
    uint32_t site;
    std::string module;
  };

  [[nodiscard]] ops::LinearWeights weights(const Pass& pass) const;

  std::vector<Part> modules_;
  std::string owner_;
  int64_t in_;
  bool transposed_;
  Cut cut_;
  int64_t first_input_;
  const ops::Weight* weight_;
  Holding holding_;
  const ops::Weight* bias_ = nullptr;
  std::vector<Adapter> adapters_;
};

}  // namespace burnish::nn
