#include <torch/csrc/autograd/python_variable.h>

#include "burnish/bindings/bindings.h"

namespace burnish::bindings {

py::object to_python(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

Tensor from_python(const py::handle& object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a torch.Tensor");
  return THPVariable_Unpack(object.ptr());
}

}  // namespace burnish::bindings
