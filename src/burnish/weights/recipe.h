#pragma once

#include <map>
#include <optional>
#include <set>

#include "burnish/comm/group.h"
#include "burnish/core/fields.h"
#include "burnish/weights/tensor_merge.h"

/// Parses merge recipes in mergekit's format.
namespace burnish::weights {

/// One `parameters` block. A value is a number, a list that is interpolated over a slice's layers,
/// or rules that choose either by the tensor's name.
class MergeParameters {
 public:
  explicit MergeParameters(const Fields& owner);

  /// `depth` runs from 0 at a slice's first layer to 1 at its last.
  [[nodiscard]] std::optional<double> find(const std::string& name, const std::string& tensor,
                                           double depth) const;
  /// Adds a line for each value and filter that no call has used.
  void report_unused(std::vector<std::string>& notices) const;

 private:
  struct Rule {
    std::string filter;
    std::vector<double> values;
    mutable bool used = false;
  };

  std::string location_;
  std::map<std::string, std::vector<Rule>> rules_;
};

struct Recipe {
  struct Source {
    std::string model;
    std::optional<comm::Range> layers;  // unset for all
    MergeParameters parameters;
    std::string location;
  };
  struct Slice {
    std::vector<Source> sources;  // includes the base model
    std::string base;             // empty if there is none
    MergeParameters parameters;
  };

  explicit Recipe(const Fields& fields);

  MergeMethod method;
  std::string method_name;
  std::vector<Slice> slices;
  MergeParameters parameters;
  std::optional<at::ScalarType> dtype;
};

}  // namespace burnish::weights
