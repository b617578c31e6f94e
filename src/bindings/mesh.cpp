#include "burnish/comm/mesh.h"

#include "burnish/bindings/bindings.h"
#include "burnish/comm/watch.h"
#include "burnish/generate/generate.h"
#include "burnish/models/family.h"
#include "burnish/nn/stages.h"
#include "burnish/train/options.h"

namespace burnish::bindings {
namespace {

using comm::Layout;
using comm::Mesh;
using py::literals::operator""_a;
using Sets = std::vector<std::vector<int64_t>>;

Layout read_layout(const std::string& options, int64_t ranks) {
  return Layout::read(Fields::parse(options, "Options"), ranks);
}

std::shared_ptr<Mesh> make_mesh(const Layout& layout, const std::string& device,
                                const std::function<std::optional<std::string>(Sets)>& connect) {
  const py::gil_scoped_release release;
  return std::make_shared<Mesh>(layout, at::Device(device), [&](const Sets& sets) {
    const auto name = connect(sets);
    return name ? comm::Link::open(*name) : nullptr;
  });
}

void check_model(const Layout& layout, const std::string& text) {
  const Fields config = Fields::parse(text, "The model's config");
  nn::require_trained_layout(models::describe(models::language_config(config)), layout);
}

}  // namespace

void bind_mesh(py::module_& module) {
  py::class_<Layout>(module, "Layout")
      .def(py::init(&read_layout), "options_json"_a, "ranks"_a)
      .def_property_readonly("data", &Layout::data)
      .def_property_readonly("splits_passes", &Layout::splits_passes)
      .def("check_model", check_model, "config_json"_a)
      .def("check_generation", generate::require_layout, "method"_a)
      .def(
          "check_optimizer",
          [](const Layout& layout, const std::string& options) {
            optim::require_layout(train::TrainOptions::from_json(options).optimizer, layout);
          },
          "train_options_json"_a)
      .def("__str__", &Layout::describe);
  py::class_<Mesh, std::shared_ptr<Mesh>>(module, "Mesh")
      .def(py::init(&make_mesh), "layout"_a, "device"_a, "connect"_a);
  py::class_<comm::Group>(module, "Group")
      .def(py::init([](const std::string& name) {
             return comm::Group(comm::Link::open(name), "the job");
           }),
           "name"_a)
      .def(
          "exchange",
          [](const comm::Group& group, const std::string& purpose, const std::string& text) {
            return group.exchange(purpose, text);
          },
          "purpose"_a, "text"_a, WithoutGil());
  module.def(
      "start_watch",
      [](const std::string& group, const std::string& host, double silence, double deadlock) {
        comm::Watch::start(*comm::Link::open(group), {host, silence, deadlock});
      },
      "group"_a, "host"_a, "silence_seconds"_a, "deadlock_seconds"_a, WithoutGil());
  module.def("leave_job", comm::Watch::leave, WithoutGil());
  module.def("fail_job", comm::Watch::fail, "message"_a, "exit_status"_a, WithoutGil());
}

}  // namespace burnish::bindings
