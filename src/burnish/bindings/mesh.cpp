#include "burnish/comm/mesh.h"

#include "burnish/bindings/bindings.h"
#include "burnish/comm/watchdog.h"
#include "burnish/generate/generate.h"
#include "burnish/models/family.h"
#include "burnish/nn/parallel/partition.h"
#include "burnish/train/options.h"

namespace burnish::bindings {
namespace {

using comm::Mesh;
using comm::ParallelDims;
using py::literals::operator""_a;
using RankGroups = std::vector<std::vector<int64_t>>;

ParallelDims read_dims(const std::string& options, int64_t ranks) {
  return ParallelDims::read(Fields::parse(options, "Options"), ranks);
}

std::shared_ptr<Mesh> make_mesh(
    const ParallelDims& dims, const std::string& device,
    const std::function<std::optional<std::string>(RankGroups)>& connect) {
  const py::gil_scoped_release release;
  return std::make_shared<Mesh>(dims, at::Device(device), [&](const RankGroups& groups) {
    const auto name = connect(groups);
    return name ? comm::Transport::open(*name) : nullptr;
  });
}

void check_model(const ParallelDims& dims, const std::string& text) {
  const Fields config = Fields::parse(text, "The model's config");
  nn::check_training_parallel_dims(models::spec_from_config(models::language_config(config)), dims);
}

}  // namespace

void bind_mesh(py::module_& module) {
  py::class_<ParallelDims>(module, "ParallelDims")
      .def(py::init(&read_dims), "options_json"_a, "ranks"_a)
      .def_property_readonly("data", &ParallelDims::dp)
      .def_property_readonly("is_model_parallel", &ParallelDims::is_model_parallel)
      .def("check_model", check_model, "config_json"_a)
      .def("check_generation", generate::require_supported_layout, "method"_a)
      .def(
          "check_optimizer",
          [](const ParallelDims& dims, const std::string& options) {
            optim::require_supported_layout(train::TrainOptions::from_json(options).optimizer,
                                            dims);
          },
          "train_options_json"_a)
      .def("__str__", &ParallelDims::describe);
  py::class_<Mesh, std::shared_ptr<Mesh>>(module, "Mesh")
      .def(py::init(&make_mesh), "layout"_a, "device"_a, "connect"_a);
  py::class_<comm::Group>(module, "Group")
      .def(py::init([](const std::string& name) {
             return comm::Group(comm::Transport::open(name), "the job");
           }),
           "name"_a)
      .def(
          "exchange",
          [](const comm::Group& group, const std::string& purpose, const std::string& text) {
            return group.all_gather_object(purpose, text);
          },
          "purpose"_a, "text"_a, WithoutGil());
  module.def(
      "start_watchdog",
      [](const std::string& group, const std::string& host, double silence, double deadlock) {
        comm::Watchdog::start(*comm::Transport::open(group), {host, silence, deadlock});
      },
      "group"_a, "host"_a, "silence_seconds"_a, "deadlock_seconds"_a, WithoutGil());
  module.def("leave_job", comm::Watchdog::leave, WithoutGil());
  module.def("fail_job", comm::Watchdog::fail, "message"_a, "exit_status"_a, WithoutGil());
}

}  // namespace burnish::bindings
