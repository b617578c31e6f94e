#include "burnish/bindings/bindings.h"

namespace burnish::bindings {
namespace {

using data::ImageInfo;
using data::ImageStore;
using py::literals::operator""_a;

/// `load` returns a tensor, or an error message as a str. It must not raise, since a Python
/// exception cannot leave a thread that does not hold the GIL.
void set_loader(ImageStore& image_store, std::function<py::object(const py::bytes&)> load) {
  image_store.set_loader([load = std::move(load)](std::string_view origin) {
    const py::gil_scoped_acquire acquire;
    const py::object result = load(py::bytes(origin));
    if (py::isinstance<py::str>(result)) throw RunError(result.cast<std::string>());
    return from_python(result).to(at::kFloat, false, true).tensor_data();
  });
}

}  // namespace

void bind_images(py::module_& module) {
  py::class_<ImageInfo>(module, "ImageInfo")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, double, uint64_t>(), "first"_a,
           "length"_a, "frames"_a, "height"_a, "width"_a, "seconds"_a, "key"_a);
  py::class_<ImageStore, std::shared_ptr<ImageStore>>(module, "ImageStore")
      .def(py::init())
      .def("__len__", &ImageStore::size)
      .def("add", &ImageStore::add, "example"_a, "info"_a, "origin"_a)
      .def("set_loader", set_loader, "load"_a)
      .def(
          "origin_header",
          [](const ImageStore& image_store, int64_t index) {
            const std::string_view origin = image_store.origin(index);
            return py::bytes(origin.substr(0, origin.find('\n')));
          },
          "index"_a);
}

}  // namespace burnish::bindings
