// doctor, plan and report.

#include <nlohmann/json.hpp>

#include "burnish/bindings/bindings.h"
#include "burnish/core/machine.h"
#include "burnish/doctor/checkup.h"
#include "burnish/report/page.h"
#include "burnish/train/forecast.h"

namespace burnish::bindings {
namespace {

using doctor::Checkup;
using py::literals::operator""_a;

/// JSON for programs, and text for people.
template <class Result>
py::tuple both_forms(const Result& result) {
  return py::make_tuple(result.json().dump(-1, ' ', true, Json::error_handler_t::replace),
                        py::bytes(result.text()).attr("decode")("utf-8", "replace"));
}

Checkup check_machine(const std::filesystem::path& folder, const std::vector<std::string>& devices,
                      double load_seconds, const std::string& torch, bool wants_gpus) {
  doctor::CheckupOptions options{
      folder, {devices.begin(), devices.end()}, load_seconds, wants_gpus};
  std::exception_ptr interrupted;
  options.should_stop = [&] {
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) interrupted = std::make_exception_ptr(py::error_already_set());
    return interrupted != nullptr;
  };
  Checkup checkup;
  {
    const py::gil_scoped_release release;
    checkup = Checkup::of_this_machine(options);
  }
  if (interrupted) std::rethrow_exception(interrupted);
  checkup.torch = torch;
  return checkup;
}

py::tuple forecast(const std::map<std::string, const models::Model*>& models,
                   const data::Dataset* dataset, const data::PromptDataset* prompts,
                   const comm::ParallelDims& layout, const std::string& options,
                   const std::string& method, const std::string& method_options,
                   const std::string& type, const std::optional<std::string>& device,
                   const std::string& cluster, int64_t assumed_tokens, int64_t passing_bytes) {
  const auto named = [&](const char* role) {
    return models.contains(role) ? models.at(role) : nullptr;
  };
  train::Forecast result;
  {
    const py::gil_scoped_release release;
    const Fields given = Fields::parse(cluster, "Options");
    train::ForecastRequest run{named("model"),
                               named("teacher"),
                               named("rewarder"),
                               named("reference"),
                               models::dtype_from_name(type),
                               train::TrainOptions::from_json(options),
                               layout,
                               method,
                               method_options,
                               dataset,
                               prompts,
                               assumed_tokens};
    if (device && at::Device(*device).is_cpu()) {
      // By now this process holds what a run's would, but for the model.
      static_cast<void>(ops::kernel_report(at::kCPU, run.dtype));
      run.program_bytes = static_cast<double>(resident_bytes() - passing_bytes);
    }
    run.hardware = device ? plan::Hardware::measure(at::Device(*device), run.dtype,
                                                    layout.local_world_size, given)
                          : plan::Hardware::from_options(given, run.dtype);
    result = train::Forecast::of(run);
  }
  return both_forms(result);
}

}  // namespace

void bind_advice(py::module_& module) {
  py::class_<doctor::CollectiveBandwidth>(module, "Collectives")
      .def(py::init([](const comm::Group& ranks, const std::string& device) {
             const py::gil_scoped_release release;
             return doctor::measure_collectives(ranks, at::Device(device));
           }),
           "ranks"_a, "device"_a);
  py::class_<Checkup>(module, "Checkup")
      .def_static("of_this_machine", check_machine, "folder"_a, "devices"_a, "load_seconds"_a,
                  "torch"_a, "wants_gpus"_a)
      .def_static("of_topology", Checkup::of_topology, "text"_a, "place"_a)
      .def("add", &Checkup::add, "collectives"_a, "on_these_gpus"_a)
      .def("result", both_forms<Checkup>);
  module.def("write_files", store::write_files, "folder"_a, "files"_a);
  module.def("resident_bytes", resident_bytes);
  module.def("forecast", forecast, "models"_a, "dataset"_a, "prompts"_a, "layout"_a,
             "options_json"_a, "method"_a, "method_options_json"_a, "dtype"_a, "device"_a,
             "cluster_json"_a, "assumed_tokens"_a, "passing_bytes"_a);
  module.def("write_report", report::write_page, "folders"_a, "answers"_a, "page"_a, WithoutGil());
}

}  // namespace burnish::bindings
