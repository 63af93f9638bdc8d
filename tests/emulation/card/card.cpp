// Gives a CPU build of Torch a device "cuda:0" whose memory is the host's. It must be loaded before `import torch`.
//
// Its tensors are plain tensors with the CUDA dispatch key, so views, autograd's device thread, `.numpy()`, modules and
// serialisation behave as on a card. An operation is checked against CUDA's rules on mixing devices, and is then run
// by its CPU kernel, with its tensors relabelled for the length of the call.
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <set>

using namespace c10;
using at::Tensor;

namespace {

const Device HOST(kCPU);
const Device CARD(kCUDA, 0);

// A CPU build does not have CUDA's rules, so these three lists restate them.
using Names = std::set<std::string>;
// These take a CPU tensor of no dimensions beside tensors on the card.
const Names TAKE_SCALARS = {
    "add", "sub", "rsub", "mul", "div", "pow", "remainder", "fmod", "floor_divide", "xlogy", "copysign",
    "eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum",
    "bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor",
    "where", "fill", "masked_fill", "index_fill", "_index_put_impl",
};
// The host waits for these, to read a number or a size.
const Names WAIT = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount",
    "_unique2", "unique_dim", "unique_consecutive",
    "_linalg_eigh", "cholesky_inverse", "linalg_matrix_exp",
};
// These have no kernel for integers.
const Names PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addmv", "dot"};

enum SyncDebugMode { SILENT, WARN, RAISE };
int sync_debug_mode = SILENT;
std::optional<at::Generator> card_generator;

void note_wait() {
  const char* message = "called a synchronizing CUDA operation";
  TORCH_CHECK(sync_debug_mode != RAISE, message);
  if (sync_debug_mode == WARN) TORCH_WARN(message);
}

void relabel(const Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

// Only a subclass may name the member that holds a tensor's device.
struct DeviceMember : TensorImpl {
  static constexpr auto pointer = &DeviceMember::device_opt_;
};

void relabel(const Tensor& tensor, Device device) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  impl->*DeviceMember::pointer = device;
  if (impl->has_storage()) relabel(impl->unsafe_storage(), device);
}

std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (const Tensor& part : tensors_in(value.toListRef())) tensors.push_back(part);
  }
  return tensors;
}

// The name without "aten::", and without the underscore of an operation in place.
std::string base_name(const FunctionSchema& schema) {
  std::string name = schema.name().substr(strlen("aten::"));
  if (name.back() == '_') name.pop_back();
  return name;
}

bool is_indices(const Argument& parameter, const IValue& argument) {
  return parameter.name() == "indices" && argument.isList();
}

void check_tensors(const FunctionSchema& schema, ArrayRef<IValue> arguments) {
  const std::string name = base_name(schema);
  if (name == "copy") return;
  for (size_t k = 0; k < arguments.size(); k++) {
    const Argument& parameter = schema.arguments()[k];
    bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
    for (const Tensor& tensor : tensors_in(arguments[k])) {
      bool is_integer = !tensor.is_floating_point() && !tensor.is_complex();
      TORCH_CHECK(!(is_integer && PRODUCTS.count(name)), schema.name(), " is not implemented for integers");
      bool is_scalar = tensor.dim() == 0 && !is_written && TAKE_SCALARS.count(name);
      TORCH_CHECK(
          tensor.is_cuda() || is_scalar || is_indices(parameter, arguments[k]),
          "Expected all tensors to be on the same device, but got `", parameter.name(),
          "` on cpu and others on cuda:0, in ", schema.name());
    }
  }
}

void note_waits(const FunctionSchema& schema, ArrayRef<IValue> arguments) {
  const std::string name = base_name(schema);
  if (WAIT.count(name)) note_wait();
  if (name == "repeat_interleave" && arguments.back().isNone()) note_wait();  // it was given no output_size
  if (name == "copy") {
    const Tensor& target = arguments[0].toTensor();
    bool crosses = target.is_cuda() != arguments[1].toTensor().is_cuda();
    bool is_blocking = !arguments[2].toBool();
    if (crosses && is_blocking && target.numel()) note_wait();
  }
  for (size_t k = 0; k < arguments.size(); k++) {
    if (!is_indices(schema.arguments()[k], arguments[k])) continue;
    for (const Tensor& index : tensors_in(arguments[k])) {
      if (!index.is_cuda() || index.scalar_type() == kBool) note_wait();  // to upload it, or to count a mask
    }
  }
}

// Give the CPU's kernel a device and a generator that it accepts.
void translate_option(const Argument& parameter, IValue& argument) {
  if (argument.isDevice()) {
    TORCH_CHECK(argument.toDevice().index() <= 0, "CUDA error: invalid device ordinal");
    argument = HOST;
  }
  if (parameter.name() == "generator") {
    TORCH_CHECK(argument.isNone(), "Expected a 'cuda' device type for generator but found 'cpu'");
    argument = *card_generator;
  }
}

// While this lives, the arguments that are on the card are labelled as the host's.
class Borrowed {
 public:
  explicit Borrowed(ArrayRef<IValue> arguments) {
    for (const Tensor& tensor : tensors_in(arguments)) (tensor.is_cuda() ? tensors_ : hosts_own_).push_back(tensor);
    for (const IValue& argument : arguments) {
      if (argument.isStorage() && argument.toStorage().device().is_cuda()) storages_.push_back(argument.toStorage());
    }
    relabel_all(HOST);
  }
  ~Borrowed() { relabel_all(CARD); }

  bool is_hosts_own(const Tensor& tensor) const {
    return std::any_of(hosts_own_.begin(), hosts_own_.end(), [&](const Tensor& own) { return own.is_same(tensor); });
  }

 private:
  void relabel_all(Device device) {
    for (const Tensor& tensor : tensors_) relabel(tensor, device);
    for (const Storage& storage : storages_) relabel(storage, device);
  }

  std::vector<Tensor> tensors_;
  std::vector<Tensor> hosts_own_;
  std::vector<Storage> storages_;
};

void run_on_host(const OperatorHandle& operation, DispatchKeySet, Stack* stack) {
  const FunctionSchema& schema = operation.schema();
  const size_t count = schema.arguments().size();
  ArrayRef<IValue> arguments = torch::jit::last(*stack, count);
  check_tensors(schema, arguments);
  note_waits(schema, arguments);
  for (size_t k = 0; k < count; k++) translate_option(schema.arguments()[k], torch::jit::peek(*stack, k, count));

  Borrowed borrowed(arguments);
  impl::ExcludeDispatchKeyGuard below_autograd(autograd_dispatch_keyset_with_ADInplaceOrView);
  impl::ExcludeDispatchKeyGuard below_autocast(autocast_dispatch_keyset);
  operation.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (const Tensor& result : tensors_in(torch::jit::last(*stack, schema.returns().size()))) {
    if (!borrowed.is_hosts_own(result)) relabel(result, CARD);
  }
}

struct CardAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    DataPtr data = GetDefaultCPUAllocator()->allocate(bytes);
    data.unsafe_set_device(CARD);
    return data;
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} allocator;

// There is one device and one stream, and its work is always done.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return CARD; }
  Device getDevice() const override { return CARD; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, CARD); }
  Stream getDefaultStream(Device) const override { return getStream(CARD); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(CARD); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetDefaultCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY(pretend_card, library) {
  library.def("use_generator(Generator? generator) -> ()", [](std::optional<at::Generator> generator) {
    card_generator = generator;
  });
}

extern "C" void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

// Every operation with a CPU kernel gets `run_on_host`. Torch's composite ones run as they are, down to those.
extern "C" void register_kernels() {
  SetAllocator(kCUDA, &allocator);
  // It is never freed, since that would take its kernels back.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto operation = Dispatcher::singleton().findSchema(name);
    if (!operation || name.getNamespace() != "aten") continue;
    if (operation->hasKernelForDispatchKey(DispatchKey::CPU) || toString(name) == "aten::copy_") {
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}
