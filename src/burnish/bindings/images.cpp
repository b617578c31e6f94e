#include "burnish/bindings/bindings.h"

namespace burnish::bindings {
namespace {

using data::ImageInfo;
using data::ImageStore;
using py::literals::operator""_a;

/// `read` gives a tensor, or else the words for why it cannot. No Python error may leave a thread
/// that does not hold the GIL.
void set_reader(ImageStore& gallery, std::function<py::object(const py::bytes&)> read) {
  gallery.set_loader([read = std::move(read)](std::string_view origin) {
    const py::gil_scoped_acquire acquire;
    const py::object result = read(py::bytes(origin));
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
      .def("add", &ImageStore::add, "example"_a, "facts"_a, "origin"_a)
      .def("set_loader", set_reader, "read"_a)
      .def(
          "origin_header",
          [](const ImageStore& gallery, int64_t number) {
            const std::string_view origin = gallery.origin(number);
            return py::bytes(origin.substr(0, origin.find('\n')));
          },
          "number"_a);
}

}  // namespace burnish::bindings
