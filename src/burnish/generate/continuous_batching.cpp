// Continuous batching over one pooled KV cache. The cache holds each group's prompt once, followed
// by a short run of slots for each of its sequences. It is compacted when groups join or a run
// fills up, so it needs no page table, stays about as large as its contents, and keeps keys and
// queries in the same ascending order. A recurrent layer keeps one state per sequence instead.

#include <ATen/ops/index_select.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "burnish/core/hash.h"
#include "burnish/generate/generate.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/nn/vision/image_tokens.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::generate {
namespace {

/// The free KV cache slots that compaction leaves after each sequence. Compaction copies the cache
/// once, while the decode steps in between read it this many times.
constexpr int64_t kSpareSlots = 64;

struct Sequence {
  int64_t index;      // of its prompt
  int64_t slot = 0;   // its first KV cache slot, after the shared prompt
  int64_t state = 0;  // its row of the recurrent states
};

/// Sequences that share a prompt. They start together, so all have the same length.
struct PromptGroup {
  const Tokens* prompt;
  std::vector<Sequence> sequences;
  int64_t max_new_tokens = 0;
  int64_t slot = 0;
  int64_t generated = 0;  // tokens per sequence so far; all but the last are cached
  data::Images images;
  int64_t rope_shift = 0;  // M-RoPE's position offset after the images

  [[nodiscard]] int64_t prompt_size() const { return std::ssize(*prompt); }
};

class ContinuousBatcher {
 public:
  ContinuousBatcher(const nn::Backbone& model, const std::vector<Tokens>& prompts,
                    const GenerateOptions& options, const OnToken& on_token)
      : model_(model),
        prompts_(prompts),
        options_(options),
        on_token_(on_token),
        max_batch_size_(options.max_batch_size > 0 ? options.max_batch_size
                                                   : default_max_batch_size(model.device())),
        completions_(prompts.size()) {
    const ops::MemoryUsage memory =
        ops::memory_usage_per_rank(model.device(), model.mesh().dims.local_world_size);
    if (!memory.limit_bytes) return;
    // The KV cache and recurrent states may take half of the free memory, if every sequence reaches
    // its length limit.
    int64_t slot_bytes = 0;
    int64_t state_bytes = 0;
    for (const nn::LayerSpec& layer : model.spec().layers) {
      slot_bytes +=
          layer.attention.cache_width() * static_cast<int64_t>(c10::elementSize(model.dtype()));
      state_bytes += layer.attention.state_size() * 4;
    }
    const int64_t free_bytes =
        (*memory.limit_bytes - memory.used_bytes) / (state_bytes > 0 ? 4 : 2);
    if (slot_bytes > 0) max_slots_ = free_bytes / slot_bytes;
    if (state_bytes > 0)
      max_batch_size_ = std::clamp<int64_t>(free_bytes / state_bytes, 1, max_batch_size_);
  }

  std::vector<Completion> run() {
    while (next_prompt_ < std::ssize(prompts_) || !groups_.empty()) {
      const size_t running = groups_.size();
      admit();
      if (groups_.size() > running || spare_slots_ == 0) compact_cache();
      if (groups_.size() > running) prefill(running);
      drop_finished();
      if (!groups_.empty()) decode();
      drop_finished();
    }
    // Under ZeRO-3 or expert parallelism, a rank that is done must keep joining the collectives.
    while (any_rank_active(false))
      static_cast<void>(model_.logits(model_.forward(nn::padded_to({}, 1), {0}), 1));
    return std::move(completions_);
  }

 private:
  /// Called before each forward pass. It communicates only if forward passes are collectives.
  [[nodiscard]] bool any_rank_active(bool is_active) const {
    return model_.forward_is_collective() && model_.mesh().world.host_any("generating", is_active);
  }

  [[nodiscard]] Tensor forward(const data::Batch& batch, const std::vector<int64_t>& sequences,
                               const nn::ForwardOptions& options) const {
    static_cast<void>(any_rank_active(true));
    return model_.forward(batch, sequences, options);
  }

  [[nodiscard]] PromptGroup group_for(int64_t sequence) const {
    PromptGroup group{.prompt = &prompts_[sequence]};
    if (!options_.images.empty()) group.images = options_.images[sequence];
    if (group.images.empty() || model_.spec().rotaries.at(0).mrope_axes.empty()) return group;
    data::Batch batch;
    batch.append(*group.prompt);
    batch.add_images(group.images, 0);
    group.rope_shift = nn::MropePositions::of(*model_.spec().vision, batch).last_offset;
    return group;
  }

  [[nodiscard]] bool shares_prompt(int64_t sequence, const PromptGroup& group) const {
    const auto same = [](const data::Image& a, const data::Image& b) {
      return a.key == b.key && a.seconds == b.seconds;
    };
    return prompts_[sequence] == *group.prompt &&
           (options_.images.empty() ||
            std::ranges::equal(options_.images[sequence], group.images, same));
  }

  /// Admits waiting sequences, once enough of the batch is free to justify a compaction.
  void admit() {
    int64_t sequences = 0;
    int64_t slots = 0;
    for (const PromptGroup& group : groups_) {
      sequences += std::ssize(group.sequences);
      slots += group.prompt_size() + std::ssize(group.sequences) * group.max_new_tokens;
    }
    if (sequences > max_batch_size_ * 3 / 4) return;
    while (next_prompt_ < std::ssize(prompts_)) {
      PromptGroup group = group_for(next_prompt_);
      // The last token is never an input, so it needs no position.
      const auto& positions = model_.spec().learned_positions;
      group.max_new_tokens =
          positions ? std::min(options_.max_new_tokens, *positions + 1 - group.prompt_size())
                    : options_.max_new_tokens;
      slots += group.prompt_size();
      for (; next_prompt_ < std::ssize(prompts_) && shares_prompt(next_prompt_, group);
           ++next_prompt_) {
        if (sequences > 0 &&
            (sequences == max_batch_size_ || slots + group.max_new_tokens > max_slots_))
          break;
        group.sequences.push_back({next_prompt_});
        ++sequences;
        slots += group.max_new_tokens;
      }
      if (group.sequences.empty()) return;
      groups_.push_back(std::move(group));
    }
  }

  void compact_cache() {
    std::vector<int64_t> sources;  // for each new slot, the old one
    std::vector<int64_t> states;   // likewise for recurrent states
    const auto move = [&](int64_t& slot, int64_t used, int64_t size) {
      const int64_t first = std::ssize(sources);
      sources.resize(first + size);  // free slots copy slot 0, so that they are finite
      std::iota(sources.begin() + first, sources.begin() + first + used, slot);
      slot = first;
    };
    for (PromptGroup& group : groups_) {
      move(group.slot, group.generated > 0 ? group.prompt_size() : 0, group.prompt_size());
      const int64_t used = std::max<int64_t>(group.generated - 1, 0);
      for (Sequence& sequence : group.sequences) {
        move(sequence.slot, used, std::min(used + kSpareSlots, group.max_new_tokens - 1));
        states.push_back(std::exchange(sequence.state, std::ssize(states)));
      }
    }
    spare_slots_ = kSpareSlots;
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

  /// Copies the recurrent state from a group's prefill to all of its sequences.
  void broadcast_states(const PromptGroup& group) const {
    for (const Tensor& states : cache_.states) {
      if (!states.defined() || group.sequences.size() == 1) continue;
      const int64_t first = group.sequences[0].state;
      states.narrow(0, first + 1, std::ssize(group.sequences) - 1).copy_(states[first]);
    }
  }

  /// Prefill: caches the prompts of groups [first, end), and samples each sequence's first token.
  void prefill(size_t first) {
    while (first < groups_.size()) {
      data::Batch batch;
      std::vector<int64_t> slots;
      std::vector<int64_t> states;
      std::vector<int64_t> ends;
      std::vector<int64_t> end_of_sequence;
      size_t last = first;
      for (; last < groups_.size() && batch.size() < model_.micro_batch_tokens(); ++last) {
        const PromptGroup& group = groups_[last];
        batch.add_images(group.images, batch.size());
        batch.append(*group.prompt, 0, group.slot);
        for (int64_t i = 0; i < group.prompt_size(); ++i) slots.push_back(group.slot + i);
        end_of_sequence.insert(end_of_sequence.end(), group.sequences.size(), std::ssize(ends));
        ends.push_back(batch.size() - 1);
        states.push_back(group.sequences[0].state);
      }
      const Tensor hidden =
          forward(batch, ends, {.cache = &cache_, .cache_slots = slots, .state_rows = states});
      for (size_t i = first; i < last; ++i) broadcast_states(groups_[i]);
      sample_next(hidden.index_select(0, ops::to_tensor(end_of_sequence, model_.device())),
                  std::span(groups_).subspan(first, last - first));
      first = last;
    }
  }

  /// Decode: feeds each sequence's last token, and samples its next.
  void decode() {
    data::Batch batch;
    std::vector<int64_t> slots;
    std::vector<int64_t> states;
    for (const PromptGroup& group : groups_) {
      const int64_t length = group.prompt_size() + group.generated;
      batch.add_cached_keys(group.slot, group.prompt_size(), 0, batch.size(),
                            std::ssize(group.sequences));
      for (const Sequence& sequence : group.sequences) {
        batch.add_cached_keys(sequence.slot, group.generated, group.prompt_size(), batch.size(), 1);
        batch.tokens.push_back(completions_[sequence.index].tokens.back());
        batch.positions.push_back(length - 1);
        batch.lengths.push_back(length);
        batch.rope_shifts.push_back(group.rope_shift);
        slots.push_back(sequence.slot + group.generated - 1);
        states.push_back(sequence.state);
      }
    }
    std::vector<int64_t> all(slots.size());
    std::iota(all.begin(), all.end(), 0);
    sample_next(
        forward(batch, all,
                {.cache = &cache_, .cache_slots = slots, .state_rows = states, .decoding = true}),
        groups_);
    --spare_slots_;
  }

  /// `hidden` is [sequences of all `groups`, hidden_size].
  void sample_next(const Tensor& hidden, std::span<PromptGroup> groups) {
    std::vector<Tokens> histories(hidden.size(0));
    std::vector<SampleInput> inputs;
    for (const PromptGroup& group : groups) {
      for (const Sequence& sequence : group.sequences) {
        Tokens& history = histories[inputs.size()];
        if (options_.sampling.repetition_penalty != 1) {
          history = *group.prompt;
          std::ranges::copy(completions_[sequence.index].tokens, std::back_inserter(history));
        }
        inputs.push_back({Hash()
                              .add(options_.seed)
                              .add(options_.first_sequence + sequence.index)
                              .add(group.generated)
                              .uniform(),
                          history});
      }
    }
    const auto sampled =
        sample(model_.logits(hidden, options_.vocab_limit), inputs, options_.sampling);
    auto next = sampled.begin();
    for (PromptGroup& group : groups) {
      ++group.generated;
      for (const Sequence& sequence : group.sequences) {
        const auto [token, log_prob] = *next++;
        Completion& completion = completions_[sequence.index];
        completion.tokens.push_back(token);
        completion.log_probs.push_back(log_prob);
        const bool continues = !on_token_ || on_token_(sequence.index, token);
        completion.stopped = !continues || std::ranges::count(options_.stop_token_ids, token) > 0;
      }
    }
  }

  void drop_finished() {
    for (PromptGroup& group : groups_) {
      std::erase_if(group.sequences, [&](const Sequence& sequence) {
        return completions_[sequence.index].stopped || group.generated >= group.max_new_tokens;
      });
    }
    std::erase_if(groups_, [](const PromptGroup& group) { return group.sequences.empty(); });
  }

  const nn::Backbone& model_;
  const std::vector<Tokens>& prompts_;
  const GenerateOptions& options_;
  const OnToken& on_token_;
  int64_t max_batch_size_;
  int64_t max_slots_ = std::numeric_limits<int64_t>::max();
  std::vector<Completion> completions_;
  int64_t next_prompt_ = 0;  // the first prompt that has not been admitted
  std::vector<PromptGroup> groups_;
  nn::KvCache cache_;
  int64_t spare_slots_ = 0;  // decode steps until a sequence may run out of slots
};

/// Whether every rank has memory for the unsharded weights, and as much again for the KV cache.
bool fits_unsharded(const nn::Backbone& model) {
  const ops::MemoryUsage memory =
      ops::memory_usage_per_rank(model.device(), model.mesh().dims.local_world_size);
  const int64_t free_bytes = memory.limit_bytes.value_or(INT64_MAX) - memory.used_bytes;
  const auto element = static_cast<int64_t>(c10::elementSize(model.dtype()));
  return !model.mesh().world.host_any(
      "generating",
      2 * (model.parameters().matrices.size() + model.parameters().experts.size()) * element >
          free_bytes);
}

}  // namespace

int64_t default_max_batch_size(at::Device device) { return ops::is_gpu(device) ? 512 : 128; }

std::vector<Completion> generate_completions(const nn::Backbone& model,
                                             const std::vector<Tokens>& prompts,
                                             const GenerateOptions& options,
                                             const OnToken& on_token) {
  check_sequences(model.spec(), prompts, options.images);
  const ops::NoGrad no_grad;
  if (const auto* generator = dynamic_cast<const Generator*>(&model))
    return generator->generate(prompts, options, on_token);
  const bool unsharded = options.keep_unsharded &&
                         model.parameters().matrices.zero().gathers_on_use() &&
                         fits_unsharded(model);
  if (unsharded) model.parameters().for_each_zero(&nn::ZeroSharding::keep_unsharded, true);
  std::vector<Completion> completions = ContinuousBatcher(model, prompts, options, on_token).run();
  if (unsharded) model.parameters().for_each_zero(&nn::ZeroSharding::keep_unsharded, false);
  return completions;
}

}  // namespace burnish::generate
