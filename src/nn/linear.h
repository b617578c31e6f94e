#pragma once

#include <string>
#include <vector>

#include "burnish/nn/parameters.h"
#include "burnish/nn/pass.h"
#include "burnish/nn/spec.h"

namespace burnish::nn {

struct LoraSpec {
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
};

/// One or more projections of the same input, held as one matrix and computed in one GEMM.
class Linear {
 public:
  /// `widths` are the projections' output sizes. Under a single name they are one module.
  /// Cut by rows, a tensor rank gives some of the outputs. Cut by columns, it takes some of the
  /// inputs, and gives a share of each output.
  Linear(Parameters& parameters, const LinearSpec& spec, int64_t in,
         const std::vector<int64_t>& widths, Cut cut = Cut::kNone);

  /// Unless `value_wanted`, the result serves only to send a gradient back.
  [[nodiscard]] Tensor forward(const Tensor& x, const Pass& pass, bool value_wanted = true) const;

  /// Hugging Face's modules, which LoRA targets by name.
  [[nodiscard]] const std::vector<Part>& modules() const { return modules_; }
  /// Declares an adapter for one of `modules`, under PEFT's tensor names.
  void add_adapter(Parameters& parameters, const std::string& module, const LoraSpec& spec);

 private:
  struct Adapter {
    int64_t offset;
    const ops::Weight* down;
    const ops::Weight* up;
    LoraSpec spec;
    uint32_t site;
  };

  std::vector<Part> modules_;
  int64_t in_;
  Cut cut_;
  int64_t first_input_;
  const ops::Weight* weight_;
  Holding holding_;
  const ops::Weight* bias_ = nullptr;
  std::vector<Adapter> adapters_;
};

}  // namespace burnish::nn
