// The one function that ONNX Runtime looks up, and the operators that it registers.
#include <array>
#include <deque>
#include <stdexcept>

#include "host.h"

namespace deformkit::ort {
namespace {

// Attention with more levels runs as the function that its file holds.
constexpr int kMostLevels = 8;

/// No exception may reach the runtime, whose C++ library may be another.
template <typename Body>
Status* guarded(const Api* api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return kCreateStatus(api, ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return kCreateStatus(api, ErrorCode::kFail, error.what());
  }
}

struct Input {
  ElementType type;
  Presence presence = Presence::kRequired;
};

/// One operator for one element type, which is its first input's and its output's.
struct Definition : Operator {
  std::string op_type;
  std::vector<Input> inputs;
  std::unique_ptr<Kernel> (*make)(const Node&);
};

struct Instance {
  const Api* api;
  std::unique_ptr<Kernel> kernel;
};

const Definition& defined(const Operator* op) { return *static_cast<const Definition*>(op); }

Operator callbacks() {
  Operator op{};
  op.version = kApiVersion;
  op.name = [](const Operator* self) { return defined(self).op_type.c_str(); };
  op.provider = [](const Operator*) { return "CPUExecutionProvider"; };
  op.input_count = [](const Operator* self) { return defined(self).inputs.size(); };
  op.input_type = [](const Operator* self, std::size_t i) { return defined(self).inputs[i].type; };
  op.input_presence = [](const Operator* self, std::size_t i) {
    return defined(self).inputs[i].presence;
  };
  op.input_memory = [](const Operator*, std::size_t) { return MemoryType::kDefault; };
  op.output_count = [](const Operator*) { return std::size_t{1}; };
  op.output_type = [](const Operator* self, std::size_t) { return defined(self).inputs[0].type; };
  op.output_presence = [](const Operator*, std::size_t) { return Presence::kRequired; };
  op.create_kernel = [](const Operator* self, const Api* api, const KernelInfo* info, void** made) {
    return guarded(api, [&] { *made = new Instance{api, defined(self).make(Node(api, info))}; });
  };
  op.compute = [](void* made, KernelContext* context) {
    const Instance& instance = *static_cast<Instance*>(made);
    return guarded(instance.api, [&] { instance.kernel->compute(Run(instance.api, context)); });
  };
  op.destroy_kernel = [](void* made) { delete static_cast<Instance*>(made); };
  return op;
}

/// Sessions point to the domains until they end, which may be as the process does. So these are
/// never released.
std::array<Domain*, 2> make_domains(const Api* api) {
  static auto& definitions = *new std::deque<Definition>;
  Domain* standard = nullptr;
  Domain* ours = nullptr;
  check(api, kCreateDomain(api, "", &standard));
  check(api, kCreateDomain(api, "deformkit", &ours));
  const auto add = [&](Domain* domain, Definition definition) {
    check(api, kAddOperator(api, domain, &definitions.emplace_back(std::move(definition))));
  };
  for (const ElementType type :
       {ElementType::kFloat, ElementType::kFloat16, ElementType::kDouble, ElementType::kBfloat16}) {
    const Input optional{type, Presence::kOptional};
    const std::vector<Input> inputs = {{type}, {type}, {type}, optional, optional};
    add(standard, {callbacks(), "DeformConv", inputs, make_deform_conv});
  }
  for (const ElementType type : {ElementType::kFloat, ElementType::kFloat16}) {
    const std::vector<Input> inputs = {{type}, {ElementType::kInt64}, {type}, {type}};
    for (int levels = 1; levels <= kMostLevels; ++levels) {
      add(ours, {callbacks(), "DeformAttention" + std::to_string(levels), inputs, make_attention});
    }
  }
  return {standard, ours};
}

Status* register_operators(SessionOptions* options, const ApiBase* base) {
  const Api* api = base->get_api(kApiVersion);
  if (api == nullptr) {
    return kCreateStatus(base->get_api(1), ErrorCode::kFail,
                         "deformkit's kernels need ONNX Runtime 1.17 or later");
  }
  return guarded(api, [&] {
    static const std::array<Domain*, 2> kDomains = make_domains(api);
    for (Domain* domain : kDomains) check(api, kAddDomain(api, options, domain));
  });
}

}  // namespace
}  // namespace deformkit::ort

#ifdef _WIN32
#define DEFORMKIT_ONNX_EXPORT __declspec(dllexport)
#else
#define DEFORMKIT_ONNX_EXPORT __attribute__((visibility("default")))
#endif

// NOLINTNEXTLINE(readability-identifier-naming): the runtime chose the name.
extern "C" DEFORMKIT_ONNX_EXPORT deformkit::ort::Status* RegisterCustomOps(
    deformkit::ort::SessionOptions* options, const deformkit::ort::ApiBase* base) {
  return deformkit::ort::register_operators(options, base);
}
