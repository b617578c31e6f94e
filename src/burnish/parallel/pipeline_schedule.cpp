#include "burnish/parallel/pipeline_schedule.h"

#include <deque>
#include <map>

#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/profiling.h"
#include "burnish/parallel/load_balancing.h"
#include "burnish/parallel/pipeline_p2p.h"

namespace burnish::parallel {
namespace {

class Runner {
 public:
  /// The first `counted` batches add to the experts' load. With `settles`, they are the last to.
  Runner(const nn::Decoder& model, const MicroBatches& passes, int64_t counted = 0,
         bool settles = false)
      : model_(model),
        mesh_(model.mesh()),
        passes_(passes),
        counted_(counted),
        settles_(settles),
        last_chunk_(mesh_.dims.pp * mesh_.dims.virtual_stages - 1) {}

  void run() {
    const c10::AutoGradMode grad_mode(passes_.training);
    const auto tasks =
        schedule_1f1b(mesh_.dims, mesh_.pipeline.rank(), passes_.count, passes_.training);
    for (int64_t index = 0; model_.vision() != nullptr && index < passes_.count; ++index)
      model_.vision()->prefetch(passes_.batch(index));
    size_t started = 0;
    for (const auto& [kind, task] :
         pipeline_actions(mesh_.dims, mesh_.pipeline.rank(), passes_.count, passes_.training)) {
      if (kind == PipelineAction::kSendOutput) {
        send(task, std::exchange(outgoing_, {}));
        continue;
      }
      expect_input(task);
      if (kind == PipelineAction::kRecvInput) continue;
      // A message travels only once it is expected, and so the next does while this task runs. A
      // GPU must keep to the order of `actions`.
      if (++started < tasks.size() && last_chunk_ > 0 && model_.device().is_cpu())
        expect_input(tasks[started]);
      task.is_backward ? backward(task) : forward(task);
      if (task.is_backward || !passes_.training) flights_.erase({task.micro_batch, task.chunk});
    }
    for (auto& sends : sends_) {
      for (const comm::Work& done : sends) done();
    }
    if (!passes_.training) return;
    // Stages that end early are idle, which later collectives would count as communication.
    if (last_chunk_ > 0)
      mesh_.pipeline.all_reduce(ops::zeros({1}, at::TensorOptions(model_.device())));
    model_.parameters().finish_gradients();
  }

 private:
  struct Message {
    Tensor values;
    comm::Work arrival;

    Tensor take() {
      if (arrival) std::exchange(arrival, nullptr)();
      return std::exchange(values, {});
    }
  };

  /// A micro-batch in a chunk, from its forward pass to its backward pass.
  struct Flight {
    data::Batch batch;
    Message input;
    Tensor input_grad;
    Tensor output;
    Message output_grad;
  };

  [[nodiscard]] nn::ForwardOptions options_for(const PipelineTask& task) const {
    nn::ForwardOptions options = passes_.options;
    options.last_micro_batch = task.micro_batch + 1 == passes_.count;
    return options;
  }

  void expect_input(const PipelineTask& task) {
    const auto [entry, is_new] = flights_.try_emplace({task.micro_batch, task.chunk});
    Flight& flight = entry->second;
    if (is_new) flight.batch = nn::padded_to(passes_.batch(task.micro_batch), 1);
    Message& message = task.is_backward ? flight.output_grad : flight.input;
    if (task.chunk == (task.is_backward ? last_chunk_ : 0) || message.values.defined()) return;
    const comm::Mesh::P2pChannel& edge = (task.is_backward ? mesh_.backward : mesh_.forward).in;
    message.values = model_.empty_stage_activation(flight.batch);
    message.arrival = edge.pair.recv(message.values, edge.peer());
  }

  void send(const PipelineTask& task, const Tensor& values) {
    const comm::Mesh::P2pChannel& edge = (task.is_backward ? mesh_.backward : mesh_.forward).out;
    auto& sends = sends_.at(task.is_backward ? 1 : 0);
    sends.push_back(edge.pair.send(values.tensor_data().contiguous(), edge.peer()));
    // No schedule leaves a message unread for so long, and so this only frees its memory.
    if (std::ssize(sends) <= 2 * mesh_.dims.pp) return;
    sends.front()();
    sends.pop_front();
  }

  void forward(const PipelineTask& task) {
    Flight& flight = flights_.at({task.micro_batch, task.chunk});
    const nn::ForwardOptions options = options_for(task);
    Tensor input = flight.input.take();
    if (input.defined()) input = ops::capture_gradient(input, flight.input_grad);
    if (options.expert_load != nullptr) options.expert_load->counting = task.micro_batch < counted_;
    if (!mesh_.is_single_process())
      ops::PhaseTimes::add_forward_macs(forward_cost(model_, flight.batch));
    {
      const ops::PhaseTimer phase(passes_.training ? ops::Phase::kForward : ops::Phase::kScoring,
                                  model_.device());
      flight.output = model_.forward(task.chunk, input, flight.batch,
                                     flight.batch.targets.hidden_indices, options);
    }
    if (options.expert_load != nullptr) options.expert_load->counting = false;
    if (settles_ && task.micro_batch + 1 == counted_) options.expert_load->all_reduce(mesh_.world);
    if (task.chunk < last_chunk_) {
      outgoing_ = flight.output;
      return;
    }
    const ops::PhaseTimer phase(passes_.training ? ops::Phase::kHead : ops::Phase::kScoring,
                                model_.device());
    model_.with_head(passes_.training, options, [&] {
      flight.output_grad.values = passes_.head(task.micro_batch, flight.batch, flight.output);
    });
  }

  void backward(const PipelineTask& task) {
    Flight& flight = flights_.at({task.micro_batch, task.chunk});
    const Tensor grad = flight.output_grad.take();
    const ops::PhaseTimer phase(ops::Phase::kBackward, model_.device());
    model_.backward(flight.output, grad, options_for(task));
    if (task.chunk > 0) outgoing_ = flight.input_grad;
  }

  const nn::Decoder& model_;
  const comm::Mesh& mesh_;
  const MicroBatches& passes_;
  int64_t counted_;
  bool settles_;
  int64_t last_chunk_;
  std::map<std::pair<int64_t, int64_t>, Flight> flights_;
  Tensor outgoing_;  // the last task's output, until it is sent
  std::array<std::deque<comm::Work>, 2> sends_;
};

}  // namespace

std::vector<PipelineTask> schedule_1f1b(const comm::ParallelDims& layout, int64_t stage,
                                        int64_t batches, bool trains) {
  const int64_t stages = layout.pp;
  const int64_t chunks = layout.virtual_stages;
  // Micro-batches go through a chunk in rounds of one for each stage.
  const auto task = [&](int64_t turn, bool is_backward) {
    const int64_t round = turn / stages;
    const int64_t own = is_backward ? chunks - 1 - round % chunks : round % chunks;
    return PipelineTask{round / chunks * stages + turn % stages, own * stages + stage, is_backward};
  };
  const int64_t turns = batches * chunks;
  const int64_t later = stages - 1 - stage;
  const int64_t lead = chunks == 1 ? later : 2 * later + (chunks - 1) * stages;
  std::vector<PipelineTask> tasks;
  for (int64_t turn = 0; turn < turns + lead; ++turn) {
    if (turn < turns) tasks.push_back(task(turn, false));
    if (trains && turn >= lead) tasks.push_back(task(turn - lead, true));
  }
  return tasks;
}

void run_schedule(const nn::Decoder& model, const MicroBatches& passes) {
  nn::ExpertLoad* load = passes.options.expert_load;
  if (load == nullptr) return Runner(model, passes).run();
  const comm::Mesh& mesh = model.mesh();
  if (!load->has_aux_loss()) {
    Runner(model, passes, passes.count).run();
    return load->all_reduce(mesh.world);
  }
  // A backward pass needs the whole update's load. The first micro-batch can be counted in its own
  // forward pass, unless a pipeline starts on others meanwhile.
  const int64_t own = mesh.pipeline.is_single_rank() ? std::min<int64_t>(passes.count, 1) : 0;
  const MicroBatches survey{
      passes.count - own, [&](int64_t index) { return passes.batch(own + index); },
      [](int64_t, const data::Batch&, const Tensor&) { return Tensor(); }, passes.options};
  Runner(model, survey, survey.count).run();
  if (own == 0) load->all_reduce(mesh.world);
  Runner(model, passes, own, own > 0).run();
}

}  // namespace burnish::parallel
