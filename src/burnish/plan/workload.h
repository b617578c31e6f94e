#pragma once

#include <functional>
#include <string>
#include <vector>

#include "burnish/data/sampler.h"

/// The work that a method makes of its data.
namespace burnish::plan {

/// Of one row, or of one update.
struct Work {
  double documents = 0;  // none of which can be split between micro-batches
  double tokens = 0;
  double targets = 0;
  double pairs = 0;  // of a query and a key that it sees, were there no window
  double longest = 0;
  double prompt_tokens = 0;  // the tokens that are read before any is written
  double patches = 0;
  double patch_pairs = 0;

  /// Adds a document whose answers each see only the prompt.
  void add_document(int64_t prompt, const std::vector<int64_t>& answers = {});
  Work& operator+=(const Work& other);
  /// With its sums scaled. Nothing at all has no longest document.
  [[nodiscard]] Work scaled(double share) const;
};

/// A data set's longest example, for a message about memory.
struct LongestExample {
  int64_t tokens = 0;
  std::function<std::string()> place;  // unset if there is no such example to name
};

struct Workload {
  int64_t rows = 0;
  std::function<Work(int64_t row)> work_of;
  /// The order of rows, given the one that was asked for. Optional.
  std::function<data::SamplerOptions(const data::SamplerOptions&)> order;
  int64_t longest_document = 0;
  int64_t longest_row = 0;  // if it is known
  int64_t max_patches = 0;  // in one document
  LongestExample longest_example;
  LongestExample longest_eval_example;

  double no_grad_passes = 0;        // further forward passes over an update's rows
  double precompute_passes = 0;     // over each row, once, before the first update
  bool needs_all_logprobs = false;  // the loss's slopes are known only once all targets are scored
  bool copies_weights = false;      // of all that trains, as the reference
  bool run_mtp = false;             // further tokens too
  double trained_fraction = 1;      // of a row's work, in each of its updates
  double generations = 0;           // for each update
  int64_t completions = 0;          // of each row, in a generation
  int64_t completion_tokens = 0;    // at most
};

/// A run's updates, as far as they are looked at.
struct WorkloadStats {
  Workload workload;
  int64_t steps = 0;
  int64_t rows_per_step = 0;
  double distinct_steps = 0;  // those that bring rows not seen before
  std::vector<Work> sampled;  // updates
  Work heaviest;              // in tokens and patches, or a little more if some were not looked at

  /// The sampler must follow the demand's order.
  static WorkloadStats of(Workload demand, data::Sampler sampler, int64_t steps);
  [[nodiscard]] Work mean() const;
};

}  // namespace burnish::plan
