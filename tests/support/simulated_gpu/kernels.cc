// Registers TensorFlow's own CPU kernels for the simulated GPU as well.
//
// The GPU's memory is really the host's, so a CPU kernel can work on it. The kernel allocates
// through its context, so its outputs and its scratch space come from the GPU's allocator.

#include <memory>
#include <set>
#include <string>
#include <utility>

#include "tensorflow/core/framework/op_kernel.h"

// Included, so that TensorFlow's headers are compiled only once.
#include "recurrent.cc"

using namespace tensorflow;

namespace {

// As with CUDA's kernels, shapes, axes and all arithmetic on int32 stay on the host.
const std::set<std::string> kShapeTypes = {"Index", "Taxis",     "Tidx",   "Tlen",      "Tperm",
                                           "Tshape", "Tpaddings", "Tmultiples", "index_type"};

bool StaysOnHost(const OpDef::ArgDef& argument) {
  return argument.type() == DT_INT32 || argument.type() == DT_RESOURCE ||
         kShapeTypes.count(argument.type_attr());
}

// Whether the operation computes on numbers. Input pipelines, lookups and summaries do not.
bool Computes(const OpDef& operation) {
  const std::string& name = operation.name();
  if (name.find("TemporaryVariable") != name.npos) return true;  // Grappler adds up in these.
  bool updates = name.rfind("Resource", 0) == 0 || name.rfind("Assign", 0) == 0;
  if (operation.is_stateful() && !updates && name.find("Random") == name.npos && name != "Empty")
    return false;
  for (const auto* arguments : {&operation.input_arg(), &operation.output_arg()})
    for (const auto& argument : *arguments)
      if (argument.type() == DT_STRING || argument.type() == DT_VARIANT ||
          !argument.type_list_attr().empty() || (argument.type() == DT_RESOURCE && !updates))
        return false;
  return name[0] != '_' && operation.input_arg_size() > 0;
}

// The type of data that a kernel is for. One that takes any type counts as one for floats.
DataType TypeOf(const KernelDef& kernel) {
  for (const auto& constraint : kernel.constraint())
    if (constraint.name() == "T" || constraint.name() == "dtype" || constraint.name() == "Tparams")
      return constraint.allowed_values().list().type(0);
  return DT_FLOAT;
}

class CpuKernelOnGpu : public OpKernel {
 public:
  explicit CpuKernelOnGpu(OpKernelConstruction* construction) : OpKernel(construction) {
    DeviceBase* device = construction->device();
    absl::Status status;
    kernel_ = CreateOpKernel(DeviceType(DEVICE_CPU), device, device->GetAllocator({}), def(),
                             construction->graph_def_version(), &status);
    construction->SetStatus(status);
  }

  void Compute(OpKernelContext* context) override { kernel_->Compute(context); }

 private:
  std::unique_ptr<OpKernel> kernel_;
};

OpKernel* Create(OpKernelConstruction* construction) { return new CpuKernelOnGpu(construction); }

}  // namespace

extern "C" void TF_InitKernel() {
  const KernelList all = GetAllRegisteredKernels();
  std::set<std::pair<std::string, DataType>> on_every_device;  // such as Reshape and Identity
  for (const KernelDef& kernel : all.kernel())
    if (kernel.device_type() == DEVICE_DEFAULT || kernel.device_type() == DEVICE_GPU)
      on_every_device.emplace(kernel.op(), TypeOf(kernel));

  for (const KernelDef& kernel : all.kernel()) {
    const OpRegistrationData* registered = OpRegistry::Global()->LookUp(kernel.op());
    const DataType type = TypeOf(kernel);
    if (kernel.device_type() != DEVICE_CPU || !kernel.label().empty() || !registered ||
        !DataTypeCanUseMemcpy(type) || on_every_device.count({kernel.op(), type}) ||
        !Computes(registered->op_def))
      continue;
    auto* twin = new KernelDef(kernel);
    twin->set_device_type("GPU");
    const OpDef& operation = registered->op_def;
    twin->clear_host_memory_arg();
    for (const auto* arguments : {&operation.input_arg(), &operation.output_arg()})
      for (const auto& argument : *arguments)
        if (type == DT_INT32 || StaysOnHost(argument))
          twin->add_host_memory_arg(argument.name());
    kernel_factory::OpKernelRegistrar(twin, "CpuKernelOnGpu", Create);
  }
}
