// Continuous batching over one pooled cache. The cache holds each group's prompt once, followed by
// a short lane for each of its rows. It is laid out afresh when groups join or a lane fills, so it
// stays about as large as what it holds, and keys and queries stay in the same rising order.
// A recurrent layer keeps a state for each row instead.

#include <ATen/ops/index_select.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "burnish/core/hash.h"
#include "burnish/generate/generate.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::generate {
namespace {

/// The tokens that a lane has room for beyond those it holds. Laying out afresh copies the cache
/// once, where the steps in between read it this many times.
constexpr int64_t kLaneRoom = 64;

struct Row {
  int64_t index;
  int64_t slot = 0;
  int64_t state = 0;
};

/// Rows that share a prompt. They start together, so all have the same length.
struct Group {
  const Tokens* prompt;
  std::vector<Row> rows;
  int64_t most_new = 0;
  int64_t slot = 0;
  int64_t written = 0;  // tokens that each row has picked. All but the last are cached.
  data::Images pictures;
  int64_t lag = 0;  // of its RoPE, after those

  [[nodiscard]] int64_t prompt_size() const { return std::ssize(*prompt); }
};

class Engine {
 public:
  Engine(const nn::Decoder& model, const std::vector<Tokens>& prompts,
         const GenerateOptions& options, const OnToken& on_token)
      : model_(model),
        prompts_(prompts),
        options_(options),
        on_token_(on_token),
        most_rows_(options.max_batch_size > 0 ? options.max_batch_size
                                              : default_max_batch_size(model.device())),
        completions_(prompts.size()) {
    const ops::MemoryUsage memory =
        ops::memory_usage_per_rank(model.device(), model.mesh().dims.local_world_size);
    if (!memory.limit_bytes) return;
    // The cache and any recurrent states may take half of what is free, were every row to run to
    // its limit.
    int64_t slot_bytes = 0;
    int64_t state_bytes = 0;
    for (const nn::LayerSpec& layer : model.spec().layers) {
      slot_bytes +=
          layer.attention.cache_width() * static_cast<int64_t>(c10::elementSize(model.dtype()));
      state_bytes += layer.attention.state_size() * 4;
    }
    const int64_t room = (*memory.limit_bytes - memory.used_bytes) / (state_bytes > 0 ? 4 : 2);
    if (slot_bytes > 0) most_slots_ = room / slot_bytes;
    if (state_bytes > 0) most_rows_ = std::clamp<int64_t>(room / state_bytes, 1, most_rows_);
  }

  std::vector<Completion> run() {
    while (waiting_ < std::ssize(prompts_) || !groups_.empty()) {
      const size_t running = groups_.size();
      admit();
      if (groups_.size() > running || room_ == 0) lay_out();
      if (groups_.size() > running) read_prompts(running);
      drop_finished();
      if (!groups_.empty()) step();
      drop_finished();
    }
    // A rank that is done goes on giving its shards and experts to those that are not.
    while (any_rank_goes_on(false))
      static_cast<void>(model_.logits(model_.forward(nn::padded_to({}, 1), {0}), 1));
    return std::move(completions_);
  }

 private:
  /// Comes before each pass, where a pass is a collective.
  [[nodiscard]] bool any_rank_goes_on(bool goes_on) const {
    return model_.forward_is_collective() && model_.mesh().world.host_any("generating", goes_on);
  }

  [[nodiscard]] Tensor forward(const data::Batch& batch, const std::vector<int64_t>& rows,
                               const nn::ForwardOptions& options) const {
    static_cast<void>(any_rank_goes_on(true));
    return model_.forward(batch, rows, options);
  }

  [[nodiscard]] Group group_for(int64_t row) const {
    Group group{.prompt = &prompts_[row]};
    if (!options_.images.empty()) group.pictures = options_.images[row];
    if (group.pictures.empty() || model_.spec().rotaries.at(0).mrope_axes.empty()) return group;
    data::Batch batch;
    batch.append(*group.prompt);
    batch.add_images(group.pictures, 0);
    group.lag = nn::MropePositions::of(*model_.spec().vision, batch).last_offset;
    return group;
  }

  [[nodiscard]] bool shares_prompt(int64_t row, const Group& group) const {
    const auto same = [](const data::Image& a, const data::Image& b) {
      return a.key == b.key && a.seconds == b.seconds;
    };
    return prompts_[row] == *group.prompt &&
           (options_.images.empty() ||
            std::ranges::equal(options_.images[row], group.pictures, same));
  }

  /// Takes waiting rows, once enough places are free to be worth a new layout.
  void admit() {
    int64_t rows = 0;
    int64_t slots = 0;
    for (const Group& group : groups_) {
      rows += std::ssize(group.rows);
      slots += group.prompt_size() + std::ssize(group.rows) * group.most_new;
    }
    if (rows > most_rows_ * 3 / 4) return;
    while (waiting_ < std::ssize(prompts_)) {
      Group group = group_for(waiting_);
      // The last token is never read, so it needs no position.
      const auto& positions = model_.spec().learned_positions;
      group.most_new = positions
                           ? std::min(options_.max_new_tokens, *positions + 1 - group.prompt_size())
                           : options_.max_new_tokens;
      slots += group.prompt_size();
      for (; waiting_ < std::ssize(prompts_) && shares_prompt(waiting_, group); ++waiting_) {
        if (rows > 0 && (rows == most_rows_ || slots + group.most_new > most_slots_)) break;
        group.rows.push_back({waiting_});
        ++rows;
        slots += group.most_new;
      }
      if (group.rows.empty()) return;
      groups_.push_back(std::move(group));
    }
  }

  void lay_out() {
    std::vector<int64_t> sources;  // the old slot of each new one
    std::vector<int64_t> states;   // likewise
    const auto move = [&](int64_t& slot, int64_t held, int64_t size) {
      const int64_t first = std::ssize(sources);
      sources.resize(first + size);  // slot 0 fills the rest with something finite
      std::iota(sources.begin() + first, sources.begin() + first + held, slot);
      slot = first;
    };
    for (Group& group : groups_) {
      move(group.slot, group.written > 0 ? group.prompt_size() : 0, group.prompt_size());
      const int64_t held = std::max<int64_t>(group.written - 1, 0);
      for (Row& row : group.rows) {
        move(row.slot, held, std::min(held + kLaneRoom, group.most_new - 1));
        states.push_back(std::exchange(row.state, std::ssize(states)));
      }
    }
    room_ = kLaneRoom;
    if (cache_.layers.empty()) {
      cache_ = model_.make_kv_cache(std::ssize(sources), std::ssize(states));
      return;
    }
    rearrange(cache_.layers, sources);
    rearrange(cache_.states, states);
  }

  void rearrange(Tensors& layers, const std::vector<int64_t>& sources) const {
    Tensor index;
    for (Tensor& layer : layers) {
      if (!layer.defined()) continue;
      if (!index.defined()) index = ops::to_tensor(sources, model_.device());
      Tensor moved = ops::empty({index.numel(), layer.size(1)}, layer.options());
      layer = at::index_select_out(moved, layer, 0, index);
    }
  }

  /// Gives all of a group's rows the state that the prompt left in its first.
  void share_states(const Group& group) const {
    for (const Tensor& states : cache_.states) {
      if (!states.defined() || group.rows.size() == 1) continue;
      const int64_t first = group.rows[0].state;
      states.narrow(0, first + 1, std::ssize(group.rows) - 1).copy_(states[first]);
    }
  }

  /// Caches the prompts of the groups from `first` on, and picks their rows' first tokens.
  void read_prompts(size_t first) {
    while (first < groups_.size()) {
      data::Batch batch;
      std::vector<int64_t> slots;
      std::vector<int64_t> states;
      std::vector<int64_t> ends;
      std::vector<int64_t> end_of_row;
      size_t last = first;
      for (; last < groups_.size() && batch.size() < model_.micro_batch_tokens(); ++last) {
        const Group& group = groups_[last];
        batch.add_images(group.pictures, batch.size());
        batch.append(*group.prompt, 0, group.slot);
        for (int64_t i = 0; i < group.prompt_size(); ++i) slots.push_back(group.slot + i);
        end_of_row.insert(end_of_row.end(), group.rows.size(), std::ssize(ends));
        ends.push_back(batch.size() - 1);
        states.push_back(group.rows[0].state);
      }
      const Tensor hidden =
          forward(batch, ends, {.cache = &cache_, .cache_slots = slots, .state_rows = states});
      for (size_t i = first; i < last; ++i) share_states(groups_[i]);
      pick(hidden.index_select(0, ops::to_tensor(end_of_row, model_.device())),
           std::span(groups_).subspan(first, last - first));
      first = last;
    }
  }

  /// Reads each row's last token, and picks its next.
  void step() {
    data::Batch batch;
    std::vector<int64_t> slots;
    std::vector<int64_t> states;
    for (const Group& group : groups_) {
      const int64_t length = group.prompt_size() + group.written;
      batch.add_cached_keys(group.slot, group.prompt_size(), 0, batch.size(),
                            std::ssize(group.rows));
      for (const Row& row : group.rows) {
        batch.add_cached_keys(row.slot, group.written, group.prompt_size(), batch.size(), 1);
        batch.tokens.push_back(completions_[row.index].tokens.back());
        batch.positions.push_back(length - 1);
        batch.lengths.push_back(length);
        batch.rope_shifts.push_back(group.lag);
        slots.push_back(row.slot + group.written - 1);
        states.push_back(row.state);
      }
    }
    std::vector<int64_t> all(slots.size());
    std::iota(all.begin(), all.end(), 0);
    pick(forward(batch, all,
                 {.cache = &cache_, .cache_slots = slots, .state_rows = states, .decoding = true}),
         groups_);
    --room_;
  }

  /// `hidden` has one state for each of the groups' rows.
  void pick(const Tensor& hidden, std::span<Group> groups) {
    std::vector<Tokens> histories(hidden.size(0));
    std::vector<SampleInput> draws;
    for (const Group& group : groups) {
      for (const Row& row : group.rows) {
        Tokens& history = histories[draws.size()];
        if (options_.sampling.repetition_penalty != 1) {
          history = *group.prompt;
          std::ranges::copy(completions_[row.index].tokens, std::back_inserter(history));
        }
        draws.push_back({Hash()
                             .add(options_.seed)
                             .add(options_.first_sequence + row.index)
                             .add(group.written)
                             .uniform(),
                         history});
      }
    }
    const auto picks =
        sample(model_.logits(hidden, options_.vocab_limit), draws, options_.sampling);
    auto next = picks.begin();
    for (Group& group : groups) {
      ++group.written;
      for (const Row& row : group.rows) {
        const auto [token, log_prob] = *next++;
        Completion& completion = completions_[row.index];
        completion.tokens.push_back(token);
        completion.log_probs.push_back(log_prob);
        const bool wanted = !on_token_ || on_token_(row.index, token);
        completion.stopped = !wanted || std::ranges::count(options_.stop_token_ids, token) > 0;
      }
    }
  }

  void drop_finished() {
    for (Group& group : groups_) {
      std::erase_if(group.rows, [&](const Row& row) {
        return completions_[row.index].stopped || group.written >= group.most_new;
      });
    }
    std::erase_if(groups_, [](const Group& group) { return group.rows.empty(); });
  }

  const nn::Decoder& model_;
  const std::vector<Tokens>& prompts_;
  const GenerateOptions& options_;
  const OnToken& on_token_;
  int64_t most_rows_;
  int64_t most_slots_ = std::numeric_limits<int64_t>::max();
  std::vector<Completion> completions_;
  int64_t waiting_ = 0;  // the first row that has not started
  std::vector<Group> groups_;
  nn::KvCache cache_;
  int64_t room_ = 0;  // steps until a lane may be full
};

/// Whether every rank can hold all weights, and as much again for the cache.
bool has_room_for_all(const nn::Decoder& model) {
  const ops::MemoryUsage memory =
      ops::memory_usage_per_rank(model.device(), model.mesh().dims.local_world_size);
  const int64_t room = memory.limit_bytes.value_or(INT64_MAX) - memory.used_bytes;
  const auto element = static_cast<int64_t>(c10::elementSize(model.dtype()));
  return !model.mesh().world.host_any(
      "generating",
      2 * (model.parameters().matrices.size() + model.parameters().experts.size()) * element >
          room);
}

}  // namespace

int64_t default_max_batch_size(at::Device device) { return ops::is_gpu(device) ? 512 : 128; }

std::vector<Completion> generate_completions(const nn::Decoder& model,
                                             const std::vector<Tokens>& prompts,
                                             const GenerateOptions& options,
                                             const OnToken& on_token) {
  check_sequences(model.spec(), prompts, options.images);
  const ops::NoGrad no_grad;
  const bool whole = options.keep_unsharded &&
                     model.parameters().matrices.zero().gathers_on_use() && has_room_for_all(model);
  if (whole) model.parameters().for_each_zero(&nn::ZeroSharding::keep_unsharded, true);
  std::vector<Completion> completions = Engine(model, prompts, options, on_token).run();
  if (whole) model.parameters().for_each_zero(&nn::ZeroSharding::keep_unsharded, false);
  return completions;
}

}  // namespace burnish::generate
