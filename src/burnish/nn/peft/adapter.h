#pragma once

#include <map>
#include <memory>

#include "burnish/nn/forward_context.h"
#include "burnish/nn/params/parameters.h"
#include "burnish/ops/linear/linear.h"

/// What PEFT's methods add to one linear module, under PEFT's tensor names.
namespace burnish::nn {

struct LoraSpec {
  enum Kind : uint8_t { kLora, kDora, kLoKr, kVera };
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  Kind kind = kLora;
  bool lora_bias = false;
  bool subtracts_init = false;    // as in PiSSA, whose factors do not start at zero
  int64_t decompose_factor = -1;  // LoKr's first matrix has no more rows or columns, if positive
  bool decompose_both = false;    // LoKr's first matrix may be of low rank too
  // VeRA's frozen projections, which all modules share.
  const ops::Weight* vera_a = nullptr;
  const ops::Weight* vera_b = nullptr;

  /// Whether it is nothing but products of two factors.
  [[nodiscard]] bool is_low_rank() const { return kind == kLora && !lora_bias; }
  [[nodiscard]] bool is_vanilla_lora() const { return is_low_rank() && !subtracts_init; }
};

/// Something that can be adapted: a linear module, or else what PEFT takes as a bare parameter.
struct LoraTarget {
  std::string name;
  bool is_parameter = false;
  int64_t in_features = 0;
  int64_t out_features = 0;
  bool needs_low_rank = false;
};
/// By the names of targets.
using LoraSpecs = std::map<std::string, LoraSpec>;

/// Adds a tensor's adapter to its fp32 `rows`, from `first` on. They are those of checkpoints, but
/// a linear module's are always its outputs, and a vector is one row.
using MergeFn = std::function<void(int64_t first, const Tensor& rows)>;
/// By the names of stored tensors.
using MergeFns = std::map<std::string, MergeFn>;

/// A block with weights that can be adapted.
class Adaptable {
 public:
  virtual ~Adaptable() = default;
  [[nodiscard]] virtual std::vector<LoraTarget> lora_targets() const = 0;
  /// Declares adapters for those of its targets that are named.
  virtual void add_adapters(Parameters& parameters, const LoraSpecs& specs) = 0;
  /// In one process, with adapters in fp32. The block's own weights need no memory.
  [[nodiscard]] virtual MergeFns merge_fns() const = 0;
};

/// What an adapter's file calls a module or a tensor of the base.
inline std::string peft_name(const std::string& name) { return "base_model.model." + name; }
/// The name of LoRA's tensor for a module: its `half` is 'A' or 'B'.
std::string lora_weight_name(const std::string& module, char half);
/// Likewise for the fixed factors that take off what those two start as.
std::string lora_init_name(const std::string& module, char half);

class Adapter {
 public:
  struct Target {
    std::string module;
    ParamSlice part;
    int64_t in_features = 0;
    Sharding sharding = Sharding::kReplicated;
    // On this rank.
    comm::Range outputs;
    int64_t first_input = 0;
  };

  static std::unique_ptr<Adapter> make(Parameters& parameters, const Target& place,
                                       const LoraSpec& spec);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  /// Adds what the linear op itself can compute.
  virtual void add_factors(std::vector<ops::LoraWeights>& /*factors*/,
                           const ForwardContext& /*pass*/) const {}
  /// Unless the spec is of low rank: the module's result, from its outputs `y` of that op. `base`
  /// has the module's own weights.
  [[nodiscard]] virtual Tensor postprocess(const Tensor& y, const Tensor& x,
                                           const ops::LinearWeights& base,
                                           const ForwardContext& ctx) const = 0;
  virtual void add_merge_fns(MergeFns& folds) const = 0;

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const LoraSpec& spec() const { return spec_; }

 protected:
  Adapter(Target place, const LoraSpec& spec);

  [[nodiscard]] ops::Dropout dropout(const ForwardContext& ctx) const;
  [[nodiscard]] const ops::Weight* declare_vector(Parameters& parameters, const char* name,
                                                  int64_t size) const;

  Target target_;
  LoraSpec spec_;
  uint32_t dropout_site_;
};

}  // namespace burnish::nn
