#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "burnish/nn/params/zero.h"

namespace burnish::nn {

/// Whether a pipeline stage has a parameter. The first and last stages both have a tied table.
enum class StageOwnership : uint8_t { kOtherStage, kOwned, kTied, kTiedCopy };

/// What sets a tensor apart from most.
struct ParamTraits {
  /// Usually a matrix starts at random, a vector named "weight" at one, and any other at zero.
  /// kInTurn counts from 0 to `choices` - 1, over and over.
  enum Init : uint8_t { kDefault, kZero, kOne, kRandom, kLogUniform, kRoundRobin };
  Init init = kDefault;
  std::vector<int64_t> file_shape;           // that checkpoints give the same elements, if another
  int64_t stacked = 1;                       // the number of matrices that it holds
  bool is_frozen = false;                    // it gets no gradient, and does not decay
  std::optional<at::ScalarType> save_dtype;  // whatever type the rest is saved in
  int64_t choices = 0;
  /// Under LoRA+, some of an adapter's matrices have a learning rate of their own.
  enum LrGroup : uint8_t { kBaseLr, kLoraB, kEmbedding };
  LrGroup lr_group = kBaseLr;
  bool is_unused = false;  // fixed, in no file, and what is added to its gradient is dropped
};

/// A tensor of a Hugging Face checkpoint, or a block of one, and its place in a flat buffer.
struct NamedTensor {
  std::string name;
  int64_t offset = 0;
  std::vector<int64_t> shape;  // as it is computed with
  bool transposed = false;     // checkpoints hold its transpose
  bool is_embedding = false;   // an embedding or a head, with a row for each token or position
  // For a block: which whole tensor it is of, and where it starts in that.
  int64_t full_index = 0;
  int64_t row = 0;
  int64_t column = 0;
  bool is_replicated = true;
  StageOwnership ownership = StageOwnership::kOwned;
  ParamTraits traits;

  /// Its part of a buffer that is laid out like the flat one, shaped as checkpoints hold it.
  [[nodiscard]] Tensor view_in(const Tensor& flat) const;
  [[nodiscard]] ops::MasterWeight view_in(const ops::MasterWeight& flat) const;
  [[nodiscard]] std::vector<int64_t> stored_shape() const;
};

/// Some successive elements of a block of a whole tensor. A vector counts as one column.
struct Region {
  int64_t full_index = 0;
  int64_t row = 0;
  int64_t column = 0;
  int64_t columns = 0;
  int64_t first = 0;
  int64_t size = 0;

  auto operator<=>(const Region&) const = default;
  /// The whole tensor's rows that it touches.
  [[nodiscard]] comm::Range rows() const;
  /// What some rows of the whole have of it, flat, and how far into the region that starts.
  [[nodiscard]] std::pair<Tensor, int64_t> slice_of(const Tensor& rows, int64_t first_row) const;
};

/// Where a block meets a share.
struct ShardSlice {
  int64_t tensor = 0;  // among the group's blocks
  Shard shard;
  Region region;
};

/// Which ranks have which part of each whole tensor.
class Placement {
 public:
  Placement() = default;
  /// Every rank must make it.
  Placement(comm::MeshPtr mesh, std::vector<NamedTensor> wholes,
            const std::vector<NamedTensor>& blocks, const std::vector<Shard>& shares);

  /// This rank's, in order.
  [[nodiscard]] const std::vector<ShardSlice>& slices() const { return slices_; }
  [[nodiscard]] std::vector<ShardSlice> slices_of(int64_t whole) const;

  /// The values of some buffer at a share.
  using Read = std::function<Tensor(const Shard&)>;
  /// Every rank must call it. Rank `to` gets the tensor, in fp32 on the host, shaped as it is
  /// computed with.
  [[nodiscard]] Tensor gather(int64_t whole, const Read& read, int64_t to) const;

 private:
  struct Holders {
    Region region;
    std::vector<int64_t> ranks;
    Shard shard;  // if this rank is among them
  };

  comm::MeshPtr mesh_;
  std::vector<NamedTensor> full_tensors_;
  std::vector<ShardSlice> slices_;
  std::vector<std::vector<Holders>> holders_;  // by whole
};

}  // namespace burnish::nn
