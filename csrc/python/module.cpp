// moefuse._native: what this build contains, the switch by which tests reach each kernel variant, and the planner.
#include "common/overrides.h"
#include "python/block_plan.h"
#include "python/pybind.h"

namespace {

void force(std::optional<bool> portable, std::optional<bool> geforce, int slabs, int tickets, int band, int window,
           int decoder, int fp8_wgrad, int torch_products) {
  if (slabs != 0 && slabs != 2 && slabs != 4)
    throw py::value_error("slabs must be 0, 2 or 4, but is " + std::to_string(slabs));
  if (tickets < -1 || tickets > 1)
    throw py::value_error("tickets must be -1, 0 or 1, but is " + std::to_string(tickets));
  if (band < -1) throw py::value_error("band must be at least -1, but is " + std::to_string(band));
  moefuse::Overrides& overrides = moefuse::overrides();
  overrides.portable = portable.value_or(moefuse::portable_by_default());
  overrides.geforce = geforce.value_or(portable.value_or(moefuse::geforce_by_default()));
  overrides.slabs = slabs;
  overrides.tickets = tickets;
  overrides.band = band;
  overrides.window = std::max(window, 0);
  overrides.decoder = decoder;
  overrides.fp8_wgrad = fp8_wgrad;
  overrides.torch_products = torch_products;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("cuda_architectures") = py::tuple(py::str(MOEFUSE_CUDA_ARCHS).attr("split")());
  module.def("force", &force, py::arg("portable") = py::none(), py::arg("geforce") = py::none(), py::arg("slabs") = 0,
             py::arg("tickets") = -1, py::arg("band") = -1, py::arg("window") = 0, py::arg("decoder") = -1,
             py::arg("fp8_wgrad") = -1, py::arg("torch_products") = -1,
             "Overrides the choice of CUDA kernel for the whole process; with no arguments, restores it.");
  module.def(
      "portable_is_forced", [] { return moefuse::overrides().portable.load(); },
      "Whether `force` or MOEFUSE_PORTABLE keeps Hopper GPUs from their own kernels.");
  bind_block_plan(module);
}
