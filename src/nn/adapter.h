#pragma once

#include <map>
#include <memory>

#include "burnish/nn/parameters.h"
#include "burnish/nn/pass.h"
#include "burnish/ops/linear.h"

/// What PEFT's methods add to one linear module, under PEFT's tensor names.
namespace burnish::nn {

struct LoraSpec {
  enum Kind : uint8_t { kLora, kDora, kLoKr, kVera };
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  Kind kind = kLora;
  bool has_bias = false;
  bool takes_off_start = false;  // as in PiSSA, whose factors do not start at zero
  int64_t factor = -1;           // LoKr's first matrix has no more rows or columns, if positive
  bool narrows_both = false;     // LoKr's first matrix may be of low rank too
  // VeRA's frozen projections, which all modules share.
  const ops::Weight* shared_down = nullptr;
  const ops::Weight* shared_up = nullptr;

  /// Whether it is nothing but products of two factors.
  [[nodiscard]] bool is_low_rank() const { return kind == kLora && !has_bias; }
  [[nodiscard]] bool is_plain() const { return is_low_rank() && !takes_off_start; }
};

/// Something that can be adapted: a linear module, or else what PEFT takes as a bare parameter.
struct LoraTarget {
  std::string name;
  bool is_parameter = false;
  int64_t in = 0;
  int64_t out = 0;
  bool needs_low_rank = false;
};
/// By the names of targets.
using LoraSpecs = std::map<std::string, LoraSpec>;

/// Adds a tensor's adapter to its fp32 `rows`, from `first` on. They are those of checkpoints, but
/// a linear module's are always its outputs, and a vector is one row.
using Fold = std::function<void(int64_t first, const Tensor& rows)>;
/// By the names of stored tensors.
using Folds = std::map<std::string, Fold>;

/// A block with weights that can be adapted.
class Adaptable {
 public:
  virtual ~Adaptable() = default;
  [[nodiscard]] virtual std::vector<LoraTarget> targets() const = 0;
  /// Declares adapters for those of its targets that are named.
  virtual void adapt(Parameters& parameters, const LoraSpecs& specs) = 0;
  /// In one process, with adapters in fp32. The block's own weights need no memory.
  [[nodiscard]] virtual Folds folds() const = 0;
};

/// What an adapter's file calls a module or a tensor of the base.
inline std::string in_adapter(const std::string& name) { return "base_model.model." + name; }
/// The name of LoRA's tensor for a module: its `half` is 'A' or 'B'.
std::string adapter_name(const std::string& module, char half);
/// Likewise for the fixed factors that take off what those two start as.
std::string start_name(const std::string& module, char half);

class Adapter {
 public:
  struct Place {
    std::string module;
    Part part;
    int64_t in = 0;
    Cut cut = Cut::kNone;
    // On this rank.
    comm::Range outputs;
    int64_t first_input = 0;
  };

  static std::unique_ptr<Adapter> make(Parameters& parameters, const Place& place,
                                       const LoraSpec& spec);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  /// Adds what the linear op itself can compute.
  virtual void add_factors(std::vector<ops::LowRank>& /*factors*/, const Pass& /*pass*/) const {}
  /// Unless the spec is of low rank: the module's result, from its outputs `y` of that op. `base`
  /// has the module's own weights.
  [[nodiscard]] virtual Tensor finish(const Tensor& y, const Tensor& x,
                                      const ops::LinearWeights& base, const Pass& pass) const = 0;
  virtual void add_folds(Folds& folds) const = 0;

  [[nodiscard]] const Place& place() const { return place_; }
  [[nodiscard]] const LoraSpec& spec() const { return spec_; }

 protected:
  Adapter(Place place, const LoraSpec& spec);

  [[nodiscard]] ops::Dropout dropout(const Pass& pass) const;
  [[nodiscard]] const ops::Weight* declare_vector(Parameters& parameters, const char* name,
                                                  int64_t size) const;

  Place place_;
  LoraSpec spec_;
  uint32_t site_;
};

}  // namespace burnish::nn
