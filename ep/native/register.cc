// ORT's entry point: declares each op that Python has registered, or that a bundle lists.
#include <deque>
#include <map>
#include <mutex>

#include "host.h"
#include "ort/ort_support.h"
#include "plans/bundle.h"
#include "regions/node.h"
#include "regions/staging.h"

namespace ort_triton {
namespace {

using ort::CustomOp;

const Op& as_op(const CustomOp* op) { return *static_cast<const Op*>(op); }

void check_node(const Op& op, const Description& description) {
  if (op.executor == Executor::kStaged) require_cuda_provider();
  if (op.bundle) return op.bundle->check(description.interface);
  Writer details;
  details.bytes(description.message).word(static_cast<int64_t>(op.executor));
  host::ask(host::kCheckNode, details.bytes(description.interface.computation));
}

ort::Status* create_node(const CustomOp* custom_op, const ort::Api*, const ort::KernelInfo* info,
                         void** node) {
  const Op& op = as_op(custom_op);
  return ort::guarded(subject_of(op, name_of_node(info)),
                      [&] { *node = new Node(op, info, Region(op, info, check_node)); });
}

ort::Status* compute(void* kernel, ort::KernelContext* context) {
  Node& node = *static_cast<Node*>(kernel);
  return ort::guarded(node.subject(), [&] { node.compute(context); });
}

// Any number of inputs and outputs, of any types. The planner checks them.
CustomOp variadic_op() {
  CustomOp op{};
  op.version = ort::kApiVersion;
  op.GetName = [](const CustomOp* self) { return as_op(self).name.c_str(); };
  op.GetExecutionProviderType = [](const CustomOp* self) { return as_op(self).provider.c_str(); };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const CustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const CustomOp*, size_t) { return ort::kUndefinedType; };
  op.GetInputCharacteristic = [](const CustomOp*, size_t) { return ort::kVariadic; };
  op.GetOutputCharacteristic = op.GetInputCharacteristic;
  op.GetInputMemoryType = [](const CustomOp*, size_t) { return ort::kDefaultMemory; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](const CustomOp*) { return 1; };
  op.GetVariadicInputHomogeneity = [](const CustomOp*) { return 0; };
  op.GetVariadicOutputHomogeneity = op.GetVariadicInputHomogeneity;
  op.CreateKernelV2 = create_node;
  op.KernelComputeV2 = compute;
  op.KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  return op;
}

struct Registration {
  std::deque<Op> ops;  // Their addresses last.
  std::map<std::string, ort::Domain*> domains;
};

Registration read_registration(std::string_view listing, const Bundle* bundle) {
  Reader in(listing);
  const auto text = [&] { return std::string(in.bytes()); };
  Registration registration;
  std::map<std::string, Op> regions;  // For each provider.
  for (int64_t left = in.word(); left > 0; --left) {
    const Op& op = registration.ops.emplace_back(Op{variadic_op(), text(), text(), text(),
                                                    static_cast<Executor>(in.word()), in.list(text),
                                                    bundle, {}});
    const Op region{variadic_op(), kRegionDomain, kRegionOp, op.provider, op.executor, {}, {}, {}};
    regions.try_emplace(op.provider, region).first->second.members.push_back(&op);
  }
  for (const auto& [provider, region] : regions) registration.ops.push_back(region);
  for (const Op& op : registration.ops) {
    ort::Domain*& domain = registration.domains[op.domain];
    if (!domain) ort::check(ort::CreateCustomOpDomain(op.domain.c_str(), &domain));
    ort::check(ort::CustomOpDomain_Add(domain, &op));
  }
  return registration;
}

// ORT keeps pointers into a registration and never says when it is done with them, so one is
// kept for good for each distinct set of ops.
const Registration& registration_for(std::string_view listing, const Bundle* bundle) {
  using Key = std::pair<std::string, const Bundle*>;
  static std::mutex mutex;
  static auto& known = *new std::map<Key, Registration>;
  const std::lock_guard lock(mutex);
  const Key key(listing, bundle);
  const auto found = known.find(key);
  if (found != known.end()) return found->second;
  return known.emplace(key, read_registration(listing, bundle)).first->second;
}

// With no GPU it has no ops, so that ORT runs the nodes' bodies.
const Registration& current_registration() {
  if (host::is_attached()) return registration_for(host::ask(host::kListOps, {}), nullptr);
  const Bundle& bundle = Bundle::beside_library();
  if (cuda::device_count() == 0) return registration_for(Writer().word(0).message(), nullptr);
  return registration_for(bundle.ops(), &bundle);
}

// ORT rejects a domain that is added twice, so the options are marked with what they were given.
// An empty mark is none. Returns false if they have this registration already.
bool claim(ort::SessionOptions* options, const Registration& registration) {
  constexpr char kKey[] = "ort_triton.registration";
  const std::string mark = std::to_string(reinterpret_cast<uintptr_t>(&registration));
  char existing[32];
  size_t size = sizeof existing;
  if (!ort::succeeded(ort::GetSessionConfigEntry(options, kKey, existing, &size)) || !*existing) {
    ort::check(ort::AddSessionConfigEntry(options, kKey, mark.c_str()));
    return true;
  }
  if (mark == existing) return false;
  throw std::runtime_error(
      "these SessionOptions were given another bundle or library, or this one before the latest "
      "op was registered: create new SessionOptions");
}

}  // namespace

ORT_TRITON_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                                 const ort::ApiBase* base) {
  ort::api = base->GetApi(ort::kApiVersion);
  if (!ort::api) return nullptr;  // Too old to take even an error. ORT has printed why.
  return ort::guarded("ort-triton", [&] {
    const Registration& registration = current_registration();
    if (!claim(options, registration)) return;
    for (const auto& [name, domain] : registration.domains) {
      ort::check(ort::AddCustomOpDomain(options, domain));
    }
  });
}

}  // namespace ort_triton
