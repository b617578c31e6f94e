#pragma once

#include <map>
#include <memory>

#include "burnish/nn/forward_context.h"
#include "burnish/nn/params/parameters.h"
#include "burnish/ops/linear/linear.h"

/// LoRA, DoRA, LoKr and VeRA on a linear module, under PEFT's tensor names.
namespace burnish::nn {

struct LoraSpec {
  enum Kind : uint8_t { kLora, kDora, kLoKr, kVera };
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  Kind kind = kLora;
  bool lora_bias = false;
  bool subtracts_init = false;    // PiSSA and OLoRA, whose factors do not start at zero
  int64_t decompose_factor = -1;  // LoKr: if positive, bounds the size of the first factor
  bool decompose_both = false;    // LoKr: the first factor may be low-rank too
  // VeRA's frozen projections, which all modules share.
  const ops::Weight* vera_a = nullptr;
  const ops::Weight* vera_b = nullptr;

  /// Whether the adapter only adds low-rank products, which the linear op can fuse.
  [[nodiscard]] bool is_low_rank() const { return kind == kLora && !lora_bias; }
  [[nodiscard]] bool is_vanilla_lora() const { return is_low_rank() && !subtracts_init; }
};

/// A linear module, or a raw parameter (PEFT's `target_parameters`).
struct LoraTarget {
  std::string name;
  bool is_parameter = false;
  int64_t in_features = 0;
  int64_t out_features = 0;
  bool needs_low_rank = false;
};
/// Keyed by target name.
using LoraSpecs = std::map<std::string, LoraSpec>;

/// Merges an adapter into fp32 `rows` of a base tensor, which start at row `first`. Rows are in the
/// checkpoint's layout, except that a linear module's are always its output features. A vector is
/// one row.
using MergeFn = std::function<void(int64_t first, const Tensor& rows)>;
/// Keyed by the tensor's name in the checkpoint.
using MergeFns = std::map<std::string, MergeFn>;

/// A block whose weights can take adapters.
class Adaptable {
 public:
  virtual ~Adaptable() = default;
  [[nodiscard]] virtual std::vector<LoraTarget> lora_targets() const = 0;
  /// Declares an adapter for each of its targets that is in `specs`.
  virtual void add_adapters(Parameters& parameters, const LoraSpecs& specs) = 0;
  /// Needs a single process and fp32 adapters. The base weights need not be allocated.
  [[nodiscard]] virtual MergeFns merge_fns() const = 0;
};

/// The name that PEFT's adapter file gives a module or tensor of the base model.
inline std::string peft_name(const std::string& name) { return "base_model.model." + name; }
/// The name of a module's lora_A or lora_B weight. `factor` is 'A' or 'B'.
std::string lora_weight_name(const std::string& module, char factor);
/// The name of the frozen copy that cancels a factor's initial value (see `subtracts_init`).
std::string lora_init_name(const std::string& module, char factor);

class Adapter {
 public:
  struct Target {
    std::string module;
    ParamSlice part;
    int64_t in_features = 0;
    Sharding sharding = Sharding::kReplicated;
    // This tensor rank's slice of the output and input features.
    comm::Range outputs;
    int64_t first_input = 0;
  };

  static std::unique_ptr<Adapter> make(Parameters& parameters, const Target& target,
                                       const LoraSpec& spec);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  /// Appends the low-rank terms that the linear op computes itself.
  virtual void add_factors(std::vector<ops::LoraWeights>& /*factors*/,
                           const ForwardContext& /*ctx*/) const {}
  /// Turns the linear op's output `y` into the module's. Called only if the spec is not
  /// `is_low_rank`. `base` has the module's base weights.
  [[nodiscard]] virtual Tensor postprocess(const Tensor& y, const Tensor& x,
                                           const ops::LinearWeights& base,
                                           const ForwardContext& ctx) const = 0;
  virtual void add_merge_fns(MergeFns& merges) const = 0;

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const LoraSpec& spec() const { return spec_; }

 protected:
  Adapter(Target target, const LoraSpec& spec);

  [[nodiscard]] ops::Dropout dropout(const ForwardContext& ctx) const;
  [[nodiscard]] const ops::Weight* declare_vector(Parameters& parameters, const char* name,
                                                  int64_t size) const;

  Target target_;
  LoraSpec spec_;
  uint32_t dropout_site_;
};

}  // namespace burnish::nn
