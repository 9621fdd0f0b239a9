// What autograd asks of CUDA while it runs a backward pass: one device with one stream, and events.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr auto kCuda = c10::DeviceType::CUDA;

c10::Stream onlyStream() {
  return c10::Stream(c10::Stream::DEFAULT, c10::Device(kCuda, 0));
}

class OneDevice final : public c10::impl::NoOpDeviceGuardImpl<kCuda> {
  c10::Device getDevice() const override { return onlyStream().device(); }
  c10::Stream getStream(c10::Device) const noexcept override { return onlyStream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return onlyStream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

const c10::impl::DeviceGuardImplRegistrar guard(kCuda, new OneDevice);

}  // namespace

namespace at {

// torch looks its hooks up by this name.
class CUDAHooks final : public CUDAHooksInterface {
 public:
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

// It replaces torch's own, because this library is loaded first.
namespace accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return kCuda; }
}  // namespace accelerator

}  // namespace at
